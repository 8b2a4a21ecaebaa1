"""A match that is being weighed against others, with the doubt that it ends up with."""

import dataclasses
from collections.abc import Sequence

from paramtree._core.names.names import quoted
from paramtree._suggest.candidate_layouts import Fit
from paramtree._suggest.doubts import Doubt, Reason
from paramtree._suggest.families import Family
from paramtree._suggest.matches import Match

_MAIN_LEAF_ONLY = (Reason.SQUARE, Reason.SQUARE_AMONG_TRANSPOSED, Reason.TRANSPOSED_CONVOLUTION)


@dataclasses.dataclass(eq=False)
class Candidate(Match):
    """A match with what the search knows about it."""

    fits: list[Fit]
    """The layouts that are not yet ruled out."""
    doubt: Reason | None = None
    rivals: Sequence[Family] = ()
    """The families that its doubt speaks of, such as the stored ones that were not ruled out."""
    by_order: bool = False
    """Whether it was chosen as both sides' names say which of two norms runs first."""
    has_twin: bool = False
    """Whether an unplaced layer of its shape lies beside it, which it could be mistaken for."""

    def narrow(self, fits: list[Fit]) -> None:
        """Rules out all layouts but these, and chooses the first."""
        self.fits, self.fit = fits, fits[0]

    def is_transposed(self) -> bool:
        """Whether the shapes alone show that it is."""
        return all(fit.transposed for fit in self.fits)

    def as_doubt(self, fallback: Reason | None) -> Doubt | None:
        """Its doubt, or else one for the `fallback` reason, with the layers that it speaks of."""
        if not (reason := self.doubt or fallback):
            return None
        named = [self.stored]
        if reason == Reason.SEVERAL_LAYERS:
            named = sorted(self.rivals, key=lambda family: family.order)
            reason = reason if len(named) > 1 else Reason.SEVERAL_PLACES
        elif reason == Reason.ROTARY:
            return Doubt(reason, (quoted([self.stored.title]), quoted([self.model.title])))
        elif reason in (Reason.FUSED_ORDER, Reason.NORM_OFFSET):
            named = list(self.rivals)
        return Doubt(reason, details=(quoted([family.title for family in named], 4),))

    def doubted_names(self) -> list[str]:
        """The model's leaves that its doubt is about. A matrix's layout says nothing of a bias."""
        if self.doubt in _MAIN_LEAF_ONLY and "main" in self.fit.layouts:
            return self.model.all_names(["main"], (j for _, j in self.pairs))
        return self.model_names()
