"""Says in sentences how a checkpoint and a model differ."""

from paramtree._core.names.names import quoted
from paramtree._suggest.candidate_layouts import crosses_frameworks
from paramtree._suggest.draft import Draft


def causes_of(draft: Draft) -> list[str]:
    """Lists the differences that a draft's rules make up for."""
    causes = [*draft.prepared.refusals, *draft.prepared.causes]
    if wrapper := draft.wrapper:
        ours, theirs = quoted([wrapper.stored[:-1]]), quoted([wrapper.model[:-1]])
        if wrapper.stored and wrapper.model:
            causes.append(f"The checkpoint has {ours} where the model has {theirs}.")
        elif wrapper.stored:
            causes.append(f"The checkpoint has an extra outer {ours}.")
        else:
            causes.append(f"The model has an outer {theirs} that the checkpoint lacks.")
    for match in draft.matches:
        stored, model, fit = match.stored, match.model, match.fit
        one, other = ("checkpoint", "model")[
            :: 1 if len(stored.numbers) < len(model.numbers) else -1
        ]
        if fit.stack_axes and 1 in (len(stored.numbers), len(model.numbers)):
            causes.append(
                f"The {one}'s layers are scanned (stacked on axis {fit.stack_axis}),"
                f" and the {other}'s are separate."
            )
        if fit.stack_axes and "expert" in stored.words | model.words:
            causes.append(f"The {one}'s experts are stacked.")
        if crosses_frameworks(stored, model):
            side = "checkpoint" if stored.main_key == "weight" else "model"
            causes.append(f"The {side} has PyTorch's names and layouts.")
        elif stored.pieces == model.pieces and stored.numbers != model.numbers:
            causes.append("The layers are numbered differently.")
        elif stored.quantity and match.same_name:
            causes.append("The optimizer's state is nested differently.")
    return list(dict.fromkeys(causes))
