"""A match says which stored layers fill which of the model's, and in which layout."""

import dataclasses
from collections.abc import Sequence

from paramtree._suggest.candidate_layouts import Fit
from paramtree._suggest.families import Family


@dataclasses.dataclass(eq=False)
class Match:
    """Fills some or all layers of one of the model's families from a stored family."""

    stored: Family
    model: Family
    pairs: Sequence[tuple[int, int]]
    """The index of each stored layer, with that of the model's layer that it goes to."""
    fit: Fit

    @property
    def same_name(self) -> bool:
        return self.stored.path == self.model.path

    def links(self, role: str) -> list[tuple[list[str], list[str]]]:
        """For each pair of layers, the stored names and the model's names of one role."""
        ours, theirs = self.stored.names[role], self.model.names[role]
        return [(ours[i], theirs[j]) for i, j in self.pairs]

    def stored_names(self) -> list[str]:
        return self.stored.all_names(self.fit.layouts, (i for i, _ in self.pairs))

    def model_names(self) -> list[str]:
        return self.model.all_names(self.fit.layouts, (j for _, j in self.pairs))
