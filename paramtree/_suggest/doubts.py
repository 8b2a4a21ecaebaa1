"""Why a choice in a draft is only a guess, what else would fit, and what would settle it."""

import enum
from typing import NamedTuple

RUN_BOTH = "Running both models would tell: suggest_rules(..., reference=original, inputs=(x,))."


class Reason(enum.Enum):
    """The kinds of doubt. Each value completes "Unsure, as ...", and a `Doubt` fills its gaps."""

    # About the whole checkpoint.
    SECOND_COPY = "{} is a second set of the weights, by its shapes, and may be the one to load"
    OTHER_PART = "{} sounds like another part than {}, which may have nothing stored"
    REPLICAS = "the {} copies on the first axis are taken for pmap's, not for an ensemble"
    DEPTH = "{} blocks are stored and the model has {}, so the first of each are paired"
    # About the stored layer.
    SEVERAL_LAYERS = "{} fit alike, and could be swapped"
    SEVERAL_PLACES = "{} fits another of the model's layers as well"
    SHAPES_ONLY = "only its shape speaks for {}, which may be another layer"
    NAMES_DIFFER = "{} fits but has another name, so it may be another layer"
    CONTENTS_DIFFER = "{} differs in its number of layers or its biases, and may be another layer"
    MOSTLY_UNMATCHED = "most of the model has no match, so these may fit by chance"
    NUMBERS_DIFFER = "the layers are numbered differently, so an equal number may mean another"
    ORDERS_DIFFER = "some layers of the module fit only out of order, so others may be swapped"
    NESTING_DIFFERS = "{} is nested differently, so its layers are paired in order, not by number"
    LOST_SIBLING = "{} belongs to the same layer and is discarded, though it may change the result"
    TIED = "nothing is stored for it, so it is taken to be tied to {} rather than new"
    COUNT = "the optimizer has no such count stored, so it takes {} rather than starting at 0"
    # About the values.
    LORA_SCALE = "the adapter's scale is not stored, and may be other than 1"
    NORM_OFFSET = "norms named like {} usually store their scale less 1, which needs offset=1"
    # About the layout.
    STACK_AXIS = "the layers fit on axis 0 and on axis 1"
    SQUARE = "it is square, so it fits transposed or not, and no relative shows which"
    SQUARE_AMONG_TRANSPOSED = "it is square and turned like its relatives, but also fits as it is"
    UNEXPECTED_TRANSPOSE = "{} fits only transposed, so it may be another layer"
    INTERLEAVED = "query, key and value may be interleaved by head, or lie end to end"
    FUSED_ORDER = "{} is taken to hold its parts end to end, but they may be swapped or interleaved"
    SPLIT_ORDER = "an axis is split or merged as (h d), which may be (d h)"
    ROTARY = "{} and {} often differ in the order of their rotary rows, in pairs or in halves"
    TRANSPOSED_CONVOLUTION = "a transposed convolution may need its window flipped, or not"
    RARE_CONVOLUTION = "{} fits only as a depthwise or transposed convolution"
    FLATTEN_ORDER = "it may meet a flattened feature map, which is (c h w) in PyTorch, not (h w c)"
    RESIZED = "it is resized from {}, and its rows may mean something else"
    NEW_MOMENTS = "its new part starts at 0 beside an old count, so early updates are too large"
    CLASS_TOKEN = "{} loses its first rows as class tokens, though they may be the last"


_REMEDIES = {
    Reason.SECOND_COPY: "Open the one that you mean as a subtree.",
    Reason.OTHER_PART: "Check that this is the right checkpoint.",
    Reason.REPLICAS: "Check that the copies are equal.",
    Reason.DEPTH: "Check that the blocks were added or removed at the end.",
    Reason.NEW_MOMENTS: "Restore a train state with pt.resume, which starts them well.",
    Reason.LOST_SIBLING: "Give the model a place for it, or fold it in with Combine.",
    Reason.TIED: "The original's configuration says, as in tie_word_embeddings.",
    Reason.COUNT: "To restart the schedule, name it in dont_load.",
    Reason.LORA_SCALE: "Give FoldLora the alpha / rank of its training.",
    Reason.NORM_OFFSET: "Add it, unless your norm adds the 1 itself.",
    Reason.RESIZED: "Compare the vocabularies or grids.",
}


class Doubt(NamedTuple):
    """A guess about some of the model's leaves. It prints as the reason that users read."""

    reason: Reason
    details: tuple[str, ...] = ()
    """What the reason speaks of, such as the stored layers that could be swapped."""

    def __str__(self) -> str:
        return self.reason.value.format(*self.details)

    @property
    def remedy(self) -> str:
        """A sentence that says what would settle it."""
        return _REMEDIES.get(self.reason, RUN_BOTH)
