"""Works out which elements of a quantized weight share each of its scales."""

from collections.abc import Mapping, Sequence

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import quoted
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.preparation import Config
from paramtree._rules.folding.quantization import Quantized

_SMALLEST_USUAL_BLOCK = 32


def scale_grid(group: Quantized, shape: Shape, scales: Shape) -> Shape:
    """Gives the scales as many axes as the weight."""
    if len(scales) == len(shape):
        return scales
    if set(scales) <= {1}:
        return (1,) * len(shape)
    # A scale belongs to an output, which comes last in JAX's kernels and first in PyTorch's.
    ones = (1,) * (len(shape) - len(scales))
    options = [(*scales, *ones), (*ones, *scales)]
    if group.weight.endswith(("kernel", "/w")):
        options = [(*scales[:-1], *ones, scales[-1]), *reversed(options)]
    for grid in options if ones else ():
        if all(count in (1, length) for count, length in zip(grid, shape, strict=True)):
            return grid
    raise MisfitError(f"its shape {shape} does not fit that of {quoted([group.scale])}, {scales}")


def stated_blocks(config: Config) -> list[Sequence[int]]:
    """Lists the block shapes that a `quantization_config` mentions."""
    blocks = [config.get("weight_block_size")]
    for scheme in (config.get("config_groups") or {}).values():
        weights = (scheme.get("weights") or {}) if isinstance(scheme, Mapping) else {}
        group_size = weights.get("group_size") or 0
        blocks += [weights.get("block_structure"), group_size > 0 and (1, group_size)]
    return [block for block in blocks if isinstance(block, list | tuple) and len(block) == 2]


def block_shape(shape: Shape, grid: Shape, stated: Sequence[Sequence[int]]) -> Shape:
    """Works out how many elements share a scale on each axis. The last block may be cut short."""
    axes = list(zip(shape, grid, strict=True))
    if all(count in (1, length) for length, count in axes):
        return tuple(max(1, length) if count == 1 else 1 for length, count in axes)
    if 0 in grid:
        raise MisfitError(f"scales of shape {grid} do not fit its shape, {shape}")
    lead = [length if count == 1 else 1 for length, count in axes[:-2]]
    fitting = {
        (*lead, *block)
        for block in stated
        if all(
            -(-n // side) == count for (n, count), side in zip(axes, (*lead, *block), strict=True)
        )
    }
    if len(fitting) == 1:
        return fitting.pop()
    options = [_sides(length, count) for length, count in axes]
    known = {
        sides[0]
        for sides, count in zip(options, grid, strict=True)
        if len(sides) == 1 and count > 1
    }
    if grid[-2] == shape[-2]:  # Groups within a row always divide it.
        options[-1] = options[-1][:1]
    options = [x if len(x) == 1 else [side for side in x if side in known] for x in options]
    if stated or any(len(sides) != 1 for sides in options):
        raise MisfitError(
            f"its shape {shape} and scales of shape {grid} "
            + (f"do not make blocks of {tuple(stated[0])}" if stated else "leave the blocks open")
            + ". Give Dequantize block=(rows, columns)"
        )
    return tuple(sides[0] for sides in options)


def _sides(length: int, count: int) -> list[int]:
    """Lists the likely lengths of `count` blocks: an exact share, then a power of two."""
    if count == 1:
        return [length]
    exact = [length // count] if length % count == 0 else []
    power = 1 << (-(-length // count) - 1).bit_length()
    likely = not exact or (power >= _SMALLEST_USUAL_BLOCK and power not in exact)
    return [*exact, power] if likely and -(-length // power) == count else exact
