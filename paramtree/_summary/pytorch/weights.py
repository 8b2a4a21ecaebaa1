"""Counts the parameters and buffers of a PyTorch module, with the masks that pruning left in it."""

import re
from typing import Any

from paramtree._models.pytorch.observer import path_of
from paramtree._summary.sizes import ByName, Size, count_elements

_PARAMETRIZED = re.compile(r"parametrizations/([^/]+)/original$")


def count_weights(model: Any, mask: ByName) -> list[Size]:
    """The size of each tensor. A pruned parameter has its name from before it was pruned."""
    buffers = {
        path_of(name): tensor for name, tensor in model.named_buffers(remove_duplicate=False)
    }
    params, pruning = {}, {}
    for dotted, tensor in model.named_parameters(remove_duplicate=False):
        name = stored = path_of(dotted)
        for ending, mask_ending in (("_orig", "_mask"), ("/original", "/0/mask")):
            buffer = stored.removesuffix(ending) + mask_ending
            if stored.endswith(ending) and buffer in buffers:
                name = _PARAMETRIZED.sub(r"\1", stored).removesuffix("_orig")
                pruning[name] = buffers.pop(buffer)
        params[name] = tensor
    mask = {path_of(name): values for name, values in mask.items()}
    return count_elements(params, [buffers], [pruning, mask])
