"""Chooses among the matches that fit each family, and notes when that is only a guess."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from paramtree._core.names.names import prefixes
from paramtree._suggest import doubts, vocabulary
from paramtree._suggest.families import Family
from paramtree._suggest.matches import Match

_MOST_LAYERS_NOTED = 256


class Modules:
    """What the layers that are placed so far show: which modules correspond, and their layout."""

    def __init__(self, same: Iterable[str]) -> None:
        self._stored: dict[str, set[object]] = defaultdict(set)
        self._model: dict[str, set[object]] = defaultdict(set)
        self._transposed: dict[object, set[bool]] = defaultdict(set)
        self._contested: set[object] = set()
        """The layers that a guess has taken or passed over."""
        for layer in same:
            self._note(layer, layer, layer)

    def _note(self, ours: str, theirs: str, token: object) -> None:
        for modules, layer in ((self._stored, ours), (self._model, theirs)):
            for module in prefixes(layer):
                modules[module].add(token)

    def add(self, match: Match) -> None:
        firsts = {i if match.unstacks else j: (i, j) for i, j in reversed(match.pairs)}
        for at, (i, j) in sorted(firsts.items())[:_MOST_LAYERS_NOTED]:
            self._note(match.stored.layers[i], match.model.layers[j], (match, at))
        shown = {fit.transposed for fit in match.fits}
        if len(shown) == 1 and "embed" not in match.words:
            self._transposed[_block(match)].update(x for x in shown if x is not None)

    def contest(self, matches: Iterable[Match]) -> None:
        """Notes that a guess is about to choose among these."""
        self._contested.update(layer for match in matches for layer in _layers_of(match))

    def is_contested(self, match: Match) -> bool:
        """Whether it is only what an earlier guess has left."""
        return not (match.same_name or self._contested.isdisjoint(_layers_of(match)))

    def closeness(self, match: Match) -> int:
        """2 if the two layers have the same placed neighbours, 0 if they share none, else 1."""
        i, j = match.pairs[0]
        ours, theirs = (
            next(filter(None, map(modules.get, reversed(prefixes(layer)))), None)
            for modules, layer in (
                (self._stored, match.stored.layers[i]),
                (self._model, match.model.layers[j]),
            )
        )
        if not (ours and theirs):
            return 1
        if ours == theirs:
            return 2
        return 0 if ours.isdisjoint(theirs) else 1

    def has_usual_layout(self, match: Match) -> bool:
        """Whether it can be laid out as the placed layers of its block all are."""
        usual = self._transposed[_block(match)]
        return len(usual) != 1 or any(fit.transposed in (None, *usual) for fit in match.fits)


def _layers_of(match: Match) -> list[object]:
    """The first layer of each side, which stands for the rest."""
    i, j = match.pairs[0]
    return [("stored", match.stored.layers[i]), ("model", match.model.layers[j])]


def _block(match: Match) -> object:
    repeated = match.stored if len(match.stored.pieces) > 1 else match.model
    blocks = repeated.pieces[0] if len(repeated.pieces) > 1 else None
    return blocks, match.stored.main_key, match.model.main_key


def assign(
    candidates: Sequence[Match],
    modules: Modules,
    families: Sequence[Family],
    *,
    trust_ranks: bool,
    guess_alone: bool,
) -> list[Match]:
    """Chooses at most one candidate for each family: first the certain ones, then the likeliest.

    Each choice rules out its rivals, which may make another certain. Without `trust_ranks`, the
    numbers in a lone layer's name are no evidence, since they may count anything. Without
    `guess_alone`, such a layer is not guessed at, since some of its rivals may be out of sight.
    """
    if not candidates:
        return []
    search = _Search(candidates, modules, families)
    count = -1
    while count != len(search.live):
        count = len(search.live)
        for match in candidates:
            trusted = trust_ranks or len(match.pairs) > 1 or match.same_name
            if match in search.live and trusted and search.is_certain(match):
                search.take(match)
        if count == len(search.live):
            search.rule_out(modules.has_usual_layout, any)
            search.rule_out(lambda match: modules.closeness(match) > 0, all)
        if count == len(search.live):
            for match in candidates:
                if match in search.live:
                    search.take_if_forced(match)
    search.guess(lambda match: guess_alone or len(match.pairs) > 1)
    return search.chosen


class _Search:
    """The candidates that are chosen, and those that are still possible."""

    def __init__(
        self, candidates: Sequence[Match], modules: Modules, families: Sequence[Family]
    ) -> None:
        self.modules, self.live = modules, dict.fromkeys(candidates)
        self.chosen: list[Match] = []
        self.rivals: dict[Family, list[Match]] = defaultdict(list)
        for match in candidates:
            self.rivals[match.stored].append(match)
            self.rivals[match.model].append(match)
        self.unplaced = Counter(place for family in families for place in _places(family))

    def take(self, match: Match, rivals: Sequence[Family] = ()) -> None:
        """Chooses a match. It is a guess if stored `rivals` fit, or an earlier guess left it."""
        if len(rivals) > 1:
            match.doubt(doubts.SEVERAL_LAYERS, *sorted(rivals, key=lambda family: family.order))
        elif rivals or self.modules.is_contested(match):
            match.doubt(doubts.SEVERAL_PLACES)
        match.has_lookalike = self._has_lookalike(match)
        self.chosen.append(match)
        self.modules.add(match)
        self.unplaced.subtract([*_places(match.stored), *_places(match.model)])
        for lost in {*self.rivals[match.stored], *self.rivals[match.model]}:
            self._remove(lost)

    def _remove(self, match: Match) -> None:
        del self.live[match]
        self.rivals[match.stored].remove(match)
        self.rivals[match.model].remove(match)

    def _has_lookalike(self, match: Match) -> bool:
        ours, theirs = _places(match.stored), _places(match.model)
        own = Counter([*ours, *theirs])
        return any(self.unplaced[place] > count for place, count in own.items())

    def rule_out(self, is_likely: Callable[[Match], bool], which: Callable[..., bool]) -> None:
        """Removes an unlikely candidate if `any` or `all` of its two families have a likely one."""
        likely = set(filter(is_likely, self.live))
        served = {family for match in likely for family in (match.stored, match.model)}
        for match in self.live.keys() - likely:
            if which(family in served for family in (match.stored, match.model)):
                self._remove(match)

    def is_certain(self, match: Match) -> bool:
        """Whether the words in the names single out this candidate among its rivals."""
        stored, model = match.stored, match.model
        if match.same_name:
            return len(self.rivals[stored]) == len(self.rivals[model]) == 1
        if stored.ranks and model.ranks and "bias" not in stored.parts and _is_unusual(match):
            return False  # An up-projection fits a down-projection if its transpose is left out.
        ours = [rival.stored.words for rival in self.rivals[model]]
        theirs = [rival.model.words for rival in self.rivals[stored]]
        shared = frozenset.union(*ours) & frozenset.union(*theirs)
        key = stored.words & shared
        if key != model.words & shared:
            return False
        if any([words & shared for words in side].count(key) > 1 for side in (ours, theirs)):
            return False
        named = bool(stored.own_words & model.words or model.own_words & stored.words)
        in_all = frozenset.intersection(*ours, *theirs)
        distinct = len(ours) == len(theirs) == 1 or not key <= in_all
        # One layer of the right shape may be chance. A whole stack of them is not.
        is_ranked = not key.isdisjoint(stored.ranks)
        stack = len(match.pairs) > 1 and (is_ranked or not self._has_lookalike(match))
        return distinct and (named or stack)

    def take_if_forced(self, match: Match) -> None:
        """Takes a candidate that has no rival, or the earlier of two norms on both sides."""
        ours = [rival.stored for rival in self.rivals[match.model]]
        theirs = [rival.model for rival in self.rivals[match.stored]]
        if len(ours) == len(theirs) == 1:
            match.by_shape = True
            self.take(match)
        elif _first_norm(ours) is match.stored and _first_norm(theirs) is match.model:
            for pair in [m for family in ours for m in self.rivals[family]]:
                pair.by_order = True
            self.take(match)

    def guess(self, is_allowed: Callable[[Match], bool]) -> None:
        """Takes the likeliest of what is left, keeping the layers of a module together."""
        for match in [match for match in self.live if not is_allowed(match)]:
            self._remove(match)
        self.modules.contest(self.live)
        rivals = {family: [m.stored for m in live] for family, live in self.rivals.items()}
        for first in sorted(self.live, key=_likeliest_first):
            while first in self.live:
                near = sorted(
                    [*self.rivals[first.stored], *self.rivals[first.model]], key=_likeliest_first
                )
                match = max(near, key=lambda m: (not _is_unusual(m), self.modules.closeness(m)))
                self.take(match, list(dict.fromkeys(rivals[match.model])))


def _places(family: Family) -> set[object]:
    """Where its first and last layers lie and their shapes, which a lookalike would share."""
    return {
        (family.quantity, *prefixes(family.layers[at])[-1:], family.shapes[at]) for at in (0, -1)
    }


def _first_norm(families: Sequence[Family]) -> Family | None:
    """Of exactly two norms, the one that runs first, if their numbers or their words say so."""
    if len(set(families)) != 2 or not all("norm" in family.words for family in families):
        return None
    a, b = sorted(set(families), key=lambda family: family.order)
    if a.ranks != b.ranks:
        return a if a.sort == b.sort and len(a.ranks - b.ranks) == 1 else None
    first, second = (vocabulary.running_order(family.words) for family in (a, b))
    differ = any(x != y for x, y in zip(first, second, strict=False))
    return a if differ and (a.words | b.words).isdisjoint({"query", "key"}) else None


def _is_unusual(match: Match) -> bool:
    """Whether it fits only with a transpose, or without one, against the frameworks' custom."""
    usual = (None, match.is_usually_transposed)
    return not any(fit.transposed in usual for fit in match.fits)


def _likeliest_first(match: Match) -> tuple[object, ...]:
    stored, model = match.stored, match.model
    shared = len(stored.words & model.words)
    return _is_unusual(match), -shared, "ema" in stored.words, stored.order, model.order
