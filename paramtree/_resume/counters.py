"""Pairs the leaves that mirror no parameter: counters, keys and the optimizer's own numbers."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from paramtree._resume.anatomy import Anatomy, key_of, owner_of

Kind = tuple[str, frozenset[str]]
"""A leaf's key, and the keys of all the mirrors and leaves that its owner has."""


def pair_rest(
    old: Anatomy, new: Anatomy, suppliers: Mapping[str, Collection[str]]
) -> dict[str, str]:
    """Finds the stored leaf that each leaf in the rest of the new state continues, if any.

    An optimizer's number goes by its kind: its key and the fields beside it, which tell Adam's
    count from a schedule's. Any other leaf goes by its name.

    Args:
        old: The stored state.
        new: The state to fill.
        suppliers: For each owner whose moments go on, the stored owners that they come from.
    """
    old_kinds, stored = _kinds(old), set(old.rest)
    pairs: dict[str, str] = {}
    for name, kind in _kinds(new).items():
        owner = owner_of(name)
        if not new.in_optimizer(name) or new.is_bulk(name):
            found = [x for x in (name, new.name_in(old, name)) if x in stored][:1]
        elif owner in new.fields and owner not in suppliers:
            continue  # Moments that start anew need their bias correction.
        else:
            found = [x for x, theirs in old_kinds.items() if theirs == kind and old.in_optimizer(x)]
            found = [x for x in found if owner_of(x) in suppliers.get(owner, ())] or found
        found = found or _stand_ins(name, new, kind, old_kinds, old)
        if found:
            pairs[name] = _nearest(name, found, pairs.values())
    return pairs


def _kinds(state: Anatomy) -> dict[str, Kind]:
    keys = defaultdict(set)
    for name in state.rest:
        keys[owner_of(name)].add(key_of(name))
    fields = {
        owner: frozenset(own.union(state.fields.get(owner, ()))) for owner, own in keys.items()
    }
    return {name: (key_of(name), fields[owner_of(name)]) for name in state.rest}


def _stand_ins(
    name: str, new: Anatomy, kind: Kind, stored: Mapping[str, Kind], old: Anatomy
) -> list[str]:
    """Lists the stored counters that count the same as one whose own kind is not stored.

    A schedule that is new must stand at the run's number of updates, as if it had been there.
    """
    steps = [x for x in stored if _is_runs_step(x, old)]
    if _is_runs_step(name, new):
        return steps
    if not (new.in_optimizer(name) and _counts_updates(name, kind, new)):
        return []
    counts = [x for x in stored if old.in_optimizer(x) and _counts_updates(x, stored[x], old)]
    return counts or [x for x in stored if key_of(x) == "gradient_step"] or steps


def _is_runs_step(name: str, state: Anatomy) -> bool:
    """Says whether a leaf is the `step` of a train state, or of an `nnx.Optimizer` in it."""
    return key_of(name) == "step" and name.removeprefix(state.home).count("/") <= 1


def _counts_updates(name: str, kind: Kind, state: Anatomy) -> bool:
    """Says whether a leaf is a `count` with nothing but moments beside it."""
    return kind[1].difference(state.fields.get(owner_of(name), ())) == {"count"}


def _nearest(name: str, candidates: Sequence[str], used: Collection[str]) -> str:
    """Picks the candidate whose path is most like a name's, such as by a partition's label."""

    def words(path: str) -> set[str]:
        return {key for key in path.split("/") if not key.isdecimal()}

    return min(candidates, key=lambda x: (len(words(x) ^ words(name)), x in used, x != name))
