"""Keeps what the matches so far show about the modules around them, as evidence for the rest."""

from collections import defaultdict
from collections.abc import Iterable

from paramtree._core.names.names import prefixes
from paramtree._suggest.candidates import Candidate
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

    def add(self, match: Candidate) -> None:
        stacked = len(match.stored.numbers) < len(match.model.numbers)
        firsts = {i if stacked else j: (i, j) for i, j in reversed(match.pairs)}
        for at, (i, j) in sorted(firsts.items())[:_MOST_LAYERS_NOTED]:
            self._note(match.stored.layers[i], match.model.layers[j], (match, at))
        shown = {fit.transposed for fit in match.fits}
        if len(shown) == 1 and "embed" not in match.stored.words | match.model.words:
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
        return 2 if ours == theirs else 0 if ours.isdisjoint(theirs) else 1

    def has_usual_layout(self, match: Candidate) -> bool:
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
