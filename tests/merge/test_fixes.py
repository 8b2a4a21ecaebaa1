"""The fix in a mismatch error can be pasted, and says first what it would lose."""

import re

import numpy as np
import pytest

import paramtree as pt
from tests.support import assert_bits, blocks, filled

FITS = "These would make it fit"


def pasted(message):
    """The keyword arguments in a message's code lines."""
    code = "\n".join(re.findall(r"^  (?:\w+=|       \w).*", message, re.MULTILINE))
    return eval(f"dict(\n{code}\n)", {"pt": pt})


def test_dropping_what_was_never_trained_is_no_loss():
    state = {
        "best_loss": (),
        "opt_state/0/mu/w": (3,),
        "bn.num_batches_tracked": (),
        "h.0.attn.bias": (1, 1, 4, 4),
    }
    stored, model = filled({"w": (3,)} | state) | {"step": 7}, filled({"w": (3,)}, 1)
    message = str(pt.plan_merge(stored, model))
    assert FITS in message and "%" not in message
    assert_bits(pt.merge_params(stored, model, **pasted(message)), {"w": stored["w"]})


BODY = {f"b{i}/kernel": (5, 5) for i in range(3)}


@pytest.mark.parametrize(
    ("stored", "model", "sentences"),
    [
        (
            BODY | {"Dense_9/kernel": (5, 5)},
            BODY | {"Dense_9/kernel": (5, 15)},
            "That looks like a new head. This discards 25.0% of the stored weights, "
            "and leaves 50.0% of the model at init.",
        ),
        (
            BODY | {"classifier.weight": (15, 5)},
            BODY,
            "The model seems to have no head. This discards 50.0% of the stored weights.",
        ),
        (
            BODY | {"b3/kernel": (5, 5)},
            BODY,
            "Part of the trained body has no place in the model. This discards 25.0% of the",
        ),
        (
            BODY | {"stem/kernel": (15, 5)},
            BODY | {"stem/kernel": (5, 5)},
            "Part of the trained body has no place in the model. This discards 50.0% of the",
        ),
        (
            BODY,
            BODY | {"b3/kernel": (5, 5)},
            "The checkpoint lacks part of the model's body. This leaves 25.0% of the model",
        ),
        (
            {f"{copy}/{name}": shape for copy in ("params", "ema") for name, shape in BODY.items()},
            BODY,
            "The checkpoint has a second set of weights. This discards 50.0% of the",
        ),
        (
            BODY | {"embed/embedding": (15, 5)},
            BODY | {"embed/embedding": (12, 5)},
            "A table or a stack has another length in the model. This discards 10.0% of the",
        ),
        (
            BODY | {"opt_state/0/mu/w": (2,)},
            BODY | {"opt_state/0/trace/w": (2,)},
            "No weight is lost, but part of the optimizer's state starts afresh.",
        ),
    ],
)
def test_a_fix_that_loses_something_comes_after_its_cost(stored, model, sentences):
    stored, model = filled(stored), filled(model, 1)
    message = str(pt.plan_merge(stored, model))
    assert FITS not in message and sentences in message
    assert not re.search(r"Drop\(|Resize\(|dont_load=", message.partition(sentences)[0])
    assert pt.plan_merge(stored, model, **pasted(message)).ok
    assert sentences in str(pt.suggest_rules(stored, model))


def test_many_rules_can_still_be_pasted():
    names = [a + b for a in "xyz" for b in "abcdefghij"]
    stored = filled({f"{name}.weight": (2, at + 3) for at, name in enumerate(names)})
    want = {name: {"kernel": stored[f"{name}.weight"].T} for name in names}
    message = str(pt.plan_merge(stored, want))
    assert len(message.splitlines()) < 30 and len(pasted(message)["rules"]) == 30
    assert_bits(pt.merge_params(stored, want, **pasted(message)), want)


def test_convert_is_offered_only_what_it_takes(tmp_path):
    stored, like = filled(blocks(2, norm="norm", classes=7)), filled(blocks(2), 1)
    pt.save(tmp_path / "a.npz", stored)
    with pytest.raises(pt.MismatchError, match="new head") as error:
        pt.convert(tmp_path / "a.npz", tmp_path / "b.npz", like=like)
    pt.convert(tmp_path / "a.npz", tmp_path / "b.npz", like=like, **pasted(str(error.value)))
    assert sorted(pt.load(tmp_path / "b.npz")) == ["block_0", "block_1", "embed"]


def test_a_refused_scheme_is_named_and_not_dropped():
    stored = {"fc.qweight": np.zeros((4, 32), "int32"), "fc.qzeros": np.zeros((1, 4), "int32")}
    stored |= filled({"fc.scales": (1, 32), "norm.weight": (32,)})
    message = str(pt.plan_merge(stored, filled({"fc/kernel": (32, 32), "norm/scale": (32,)})))
    assert "GPTQ" in message and not pasted(message)
