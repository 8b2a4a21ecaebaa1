"""Groups leaves into the modules that `history` and `norms` give figures for."""

from collections import defaultdict
from collections.abc import Collection

from paramtree._core.leaves.roles import OPTIMIZER_STATE
from paramtree._core.names.boxes import BareNames
from paramtree._core.names.names import at_depth, natural_order, prefixes, split_at_layer


def group_by_module(
    names: Collection[str], bare: BareNames, depth: int | None
) -> dict[str, list[str]]:
    """Groups leaves by their numbered block or else their parent, or by their first `depth` keys.

    A module holds all that is under its name. So a leaf whose parent also has other modules in it
    is a module by itself.

    >>> list(group_by_module(["p/h_0/mlp/w", "p/head/w", "p/pos"], BareNames(), None))
    ['p/h_0', 'p/head', 'p/pos']
    """
    homes = {name: _module(bare[name], depth) for name in names}
    outer = {prefix for module in set(homes.values()) for prefix in prefixes(module)}
    modules = defaultdict(list)
    for name in natural_order(names):
        modules[bare[name] if homes[name] in outer else homes[name]].append(name)
    return dict(modules)


def _module(name: str, depth: int | None) -> str:
    if depth:
        return at_depth(name, depth)
    if optimizer := OPTIMIZER_STATE.search(name):
        return name[: optimizer.end() - 1]
    return split_at_layer(name)[0] or name
