"""Why a choice in a draft is only a guess, what else would fit, and what would settle it."""

from typing import NamedTuple

RUN_BOTH = "Running both models would tell: suggest_rules(..., reference=original, inputs=(x,))."


class Doubt(NamedTuple):
    """A guess about some of the model's leaves."""

    reason: str
    """It completes "Unsure, as ..."."""
    remedy: str = RUN_BOTH
    """A sentence that says what would settle it."""

    def about(self, *details: object) -> "Doubt":
        """Fills the gaps in the reason."""
        return self._replace(reason=self.reason.format(*details))


class Arbitrary(Doubt):
    """A choice of stored layer about which the names say nothing."""


# About the whole checkpoint.
SECOND_SET = Doubt(
    "{} is a second set of the weights, by its shapes, and may be the one to load",
    "Open the one that you mean as a subtree.",
)
OTHER_PART = Doubt(
    "{} sounds like another part than {}, which may have nothing stored",
    "Check that this is the right checkpoint.",
)
REPLICAS = Doubt(
    "the {} copies on the first axis are taken for pmap's, not for an ensemble",
    "Check that the copies are equal.",
)
DEPTH = Doubt(
    "{} blocks are stored and the model has {}, so the first of each are paired",
    "Check that the blocks were added or removed at the end.",
)

# About the stored layer.
SEVERAL_LAYERS = Arbitrary("{} fit alike, and could be swapped")
SEVERAL_PLACES = Arbitrary("{} fits another of the model's layers as well")
SHAPES_ONLY = Arbitrary("only its shape speaks for {}, which may be another layer")
NAMES_DIFFER = Doubt("{} fits but has another name, so it may be another layer")
CONTENTS_DIFFER = Doubt("only one side has a bias for {}, so it may be another layer")
MOSTLY_UNMATCHED = Doubt("most of the model has no match, so these may fit by chance")
NUMBERS_DIFFER = Doubt("the layers are numbered differently, so an equal number may mean another")
ORDERS_DIFFER = Doubt("some layers of the module fit only out of order, so others may be swapped")
NESTING_DIFFERS = Doubt("{} is nested differently, so its layers pair in order, not by number")
LOST_SIBLING = Doubt(
    "{} belongs to the same layer and is discarded, though it may change the result",
    "Give the model a place for it, or fold it in with Combine.",
)
TIED = Doubt(
    "nothing is stored for it, so it is taken to be tied to {} rather than new",
    "The original's configuration says, as in tie_word_embeddings.",
)
COUNT = Doubt(
    "the optimizer has no such count stored, so it takes {} rather than starting at 0",
    "To restart the schedule, name it in dont_load.",
)

# About the values.
LORA_SCALE = Doubt(
    "the adapter's scale is not stored, and may be other than 1",
    "Give FoldLora the alpha / rank of its training.",
)
NORM_OFFSET = Doubt(
    "norms named like {} usually store their scale less 1, which needs offset=1",
    "Add it, unless your norm adds the 1 itself.",
)
RESIZED = Doubt(
    "it is resized from {}, and its rows may mean something else",
    "Compare the vocabularies or grids.",
)
NEW_MOMENTS = Doubt(
    "its new part starts at 0 beside an old count, so early updates are too large",
    "Restore a train state with pt.resume, which starts them well.",
)

# About the layout.
STACK_AXIS = Doubt("the layers fit on axis 0 and on axis 1")
SQUARE = Doubt("it is square, so it fits transposed or not, and no relative shows which")
SQUARE_AMONG_TRANSPOSED = Doubt(
    "it is square and turned like its relatives, but also fits as it is"
)
UNEXPECTED_TRANSPOSE = Doubt("{} fits only transposed, so it may be another layer")
INTERLEAVED = Doubt("query, key and value may be interleaved by head, or lie end to end")
FUSED_ORDER = Doubt(
    "the parts of {} are taken to lie end to end, but may be swapped or interleaved"
)
SPLIT_ORDER = Doubt("an axis is split or merged as (h d), which may be (d h)")
ROTARY = Doubt("{} and {} often differ in the order of their rotary rows, in pairs or in halves")
TRANSPOSED_CONVOLUTION = Doubt("a transposed convolution may need its window flipped, or not")
RARE_CONVOLUTION = Doubt("{} fits only as a depthwise or transposed convolution")
FLATTEN_ORDER = Doubt("it may meet a flattened feature map: (c h w) in PyTorch, but (h w c) in JAX")
CLASS_TOKEN = Doubt("{} loses its first rows as class tokens, though they may be the last")
