"""Why a choice in a draft is only a guess, and what else would fit."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from paramtree._core.names import quoted
from paramtree._suggest.matches import Match
from paramtree._suggest.wrappers import Wrapper


class Reason(enum.Enum):
    """The kinds of doubt. Each value completes the sentence "Unsure, as ..."."""

    # About the outer prefix.
    SECOND_COPY = "{rival} holds the same leaves"
    OPTIMIZER_STATE = "{stored} looks like optimizer state"
    OTHER_PART = "{stored} sounds like another part than {model}"
    # About the stored layer.
    SEVERAL_LAYERS = "several layers have this shape"
    SHAPES_ONLY = "only the shapes agree"
    NAMES_DIFFER = "the names differ"
    CONTENTS_DIFFER = "the two sides differ in their layers or biases"
    MOSTLY_UNMATCHED = "most of the model has no match in the checkpoint"
    NUMBERS_DIFFER = "the layers are numbered differently"
    ORDERS_DIFFER = "the layers are numbered in different orders"
    NESTING_DIFFERS = "the layers are nested differently"
    FIRST_UNNUMBERED = "one side's first layer has no number"
    # About the layout.
    STACK_AXIS = "nothing shows which axis holds the layers"
    SQUARE = "it is square, and no relative shows its layout"
    SQUARE_AMONG_TRANSPOSED = "it is square, and its relatives are transposed"
    UNEXPECTED_TRANSPOSE = "it is transposed, though its name does not say so"
    INTERLEAVED = "such a layer usually interleaves query, key and value by head"
    SPLIT_ORDER = "an axis is split or merged, and nothing shows in which order"
    TRANSPOSED_CONVOLUTION = "a transposed convolution needs transpose_kernel=True, or a flip"
    FLATTEN_ORDER = "if it meets a flattened feature map, the channel order differs"
    RESIZED = "it is resized"


class Doubt(NamedTuple):
    """A guess about some of the model's leaves. It prints as the reason that users read."""

    reason: Reason
    alternatives: Sequence[Match] = ()
    """The other stored layers and layouts that fit those leaves. `Draft.choose` takes any."""
    wrapper: Wrapper | None = None
    """The outer prefix, if that is the guess. Its `rival` is the alternative."""

    def __str__(self) -> str:
        if not self.wrapper:
            return self.reason.value
        stored, model, rival = self.wrapper
        return self.reason.value.format(
            stored=quoted([stored]), model=quoted([model]), rival=rival and quoted([rival.stored])
        )
