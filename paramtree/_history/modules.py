"""Groups leaves into the modules that `history` and `norms` give figures for."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.roles import Role, optimizer_prefix, role_of
from paramtree._core.names.boxes import BareNames
from paramtree._core.names.names import at_depth, natural_order, prefixes, split_at_layer


def counted_in_norms(leaves: Mapping[str, Leaf]) -> list[str]:
    """Picks the leaves that have a magnitude: floats, and signed codes of quantized weights.

    One PRNG key, count of steps or table of positions would drown all else in its module, as a
    hyperparameter would an optimizer's moments.
    """

    def counts(name: str, leaf: Leaf) -> bool:
        role = role_of(name, leaf)
        if role is Role.COUNTER or (role is Role.OPTIMIZER and not leaf.shape):
            return False
        is_code = leaf.dtype_name in ("int8", "int4")
        return is_code or dtypes.kind(leaf.dtype_name) in ("float", "complex")

    return [name for name, leaf in leaves.items() if counts(name, leaf)]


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
    return optimizer_prefix(name) or split_at_layer(name)[0] or name
