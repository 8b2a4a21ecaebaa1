"""A draft keeps what else would fit, and any choice among that becomes working rules."""

import numpy as np
from hypothesis import given

import paramtree as pt
from paramtree import Drop, Linear, Map, Rename
from paramtree._suggest.doubts import Reason
from paramtree._suggest.draft import make_draft
from tests.suggest.test_suggest import sides
from tests.suggest.test_suggest_ports import kernels, repeated, weights
from tests.support import assert_bits, filled, flat, watched


def drafted(stored, model, **options):
    stored, model = flat(filled(stored)), flat(filled(model, 1))
    return stored, model, make_draft(watched(stored), watched(model), **options)


def merged(stored, model, draft):
    return flat(pt.merge_params(stored, model, draft.unmatched, rules=draft.rules()))


def alternative(draft, name, stored_name, transposed):
    (found,) = (
        match
        for match in draft.doubts[name].alternatives
        if stored_name in match.stored_names() and match.fit.transposed == transposed
    )
    return found


TWINS = repeated(weights({"h.{}.mlp.a": (6, 4), "h.{}.mlp.b": (6, 4)}))


def test_swapping_two_layers_of_a_scanned_model_takes_one_rule():
    model = kernels({"h/mlp/x": (3, 4, 6), "h/mlp/y": (3, 4, 6)})
    stored, model, draft = drafted(TWINS, model)
    doubt = draft.doubts["h/mlp/x/kernel"]
    assert doubt.reason == Reason.SEVERAL_LAYERS
    assert str(doubt) == "'h.*.mlp.a', 'h.*.mlp.b' fit alike, and could be swapped"
    assert [match.stored_names() for match in doubt.alternatives] == [
        ["h.0.mlp.b.weight", "h.1.mlp.b.weight", "h.2.mlp.b.weight"]
    ]
    swapped = draft.choose([*doubt.alternatives, *draft.doubts["h/mlp/y/kernel"].alternatives])
    assert swapped.rules() == [Linear("h.{i}.mlp.{w:b,a}", "h/mlp/{w:x,y}")]
    assert not swapped.doubts
    want = np.stack([stored[f"h.{i}.mlp.b.weight"].T for i in range(3)])
    assert_bits(merged(stored, model, swapped)["h/mlp/x/kernel"], want)
    assert draft.rules() == [Linear("h.{i}.mlp.{w:a,b}", "h/mlp/{w:x,y}")]


def test_choices_made_layer_by_layer_become_one_rule():
    *_, draft = drafted(TWINS, repeated(kernels({"h_{}/mlp/x": (4, 6), "h_{}/mlp/y": (4, 6)})))
    for layer in (1, 0, 2):
        doubts = (draft.doubts[f"h_{layer}/mlp/{name}/kernel"] for name in "xy")
        draft = draft.choose([doubt.alternatives[0].by_layer()[layer] for doubt in doubts])
    assert (draft.rules(), draft.doubts) == ([Linear("h.{i}.mlp.{w:b,a}", "h_{i}/mlp/{w:x,y}")], {})


def test_a_leaf_that_loses_its_stored_layer_is_unmatched():
    model = repeated(kernels({"h_{}/mlp/x": (4, 6), "h_{}/mlp/y": (4, 6)}))
    stored, model, draft = drafted(TWINS, model)
    draft = draft.choose(draft.doubts["h_1/mlp/x/kernel"].alternatives[0].by_layer()[1:2])
    assert (draft.unmatched, draft.dropped) == (["h_1/mlp/y/kernel"], ["h.1.mlp.a.weight"])
    assert set(draft.doubts) == {f"h_{i}/mlp/{name}/kernel" for i in (0, 2) for name in "xy"}
    result = merged(stored, model, draft)
    for layer, name in enumerate("aba"):
        assert_bits(result[f"h_{layer}/mlp/x/kernel"], stored[f"h.{layer}.mlp.{name}.weight"].T)


def test_a_square_matrix_keeps_its_other_layout():
    stored, model, draft = drafted(weights({"q": (4, 4)}), kernels({"q": (4, 4)}))
    assert_bits(merged(stored, model, draft)["q/kernel"], stored["q.weight"].T)
    draft = draft.choose([alternative(draft, "q/kernel", "q.weight", transposed=False)])
    assert_bits(merged(stored, model, draft)["q/kernel"], stored["q.weight"])


def test_a_square_matrix_under_its_own_name_keeps_both_layouts():
    stored, model = (repeated(weights({"h.{}.q": (4, 4), "h.{}.up": s})) for s in [(8, 4), (4, 8)])
    stored, model, draft = drafted(stored, model)
    both = "h.{i}.{w:q,up}.weight"
    assert draft.rules() == [Map(both, both, "o n -> n o")]
    assert_bits(merged(stored, model, draft), {name: value.T for name, value in stored.items()})
    draft = draft.choose([alternative(draft, "h.0.q.weight", "h.0.q.weight", transposed=False)])
    assert_bits(merged(stored, model, draft)["h.1.q.weight"], stored["h.1.q.weight"])


def test_a_stack_keeps_its_other_axis():
    stored, model, draft = drafted(repeated({"l_{}/scale": (3,)}), {"l/scale": (3, 3)})
    draft = draft.choose(draft.doubts["l/scale"].alternatives)
    assert_bits(merged(stored, model, draft)["l/scale"], np.stack(list(stored.values()), 1))


def test_a_second_copy_of_the_weights_is_kept_as_a_rival():
    shapes = {"student/l/w": (2,), "teacher/l/w": (2,)}, {"l/w": (2,)}
    doubt = drafted(*shapes)[2].doubts["l/w"]
    assert str(doubt) == "'teacher/' is a second set of the weights in 'student/'"
    draft = drafted(*shapes, wrapper=doubt.wrapper.rival)[2]
    assert (draft.rules(), draft.doubts) == (
        [Drop("student/.*"), Rename("teacher/(.*)", r"\1")],
        {},
    )


@given(sides)
def test_every_alternative_merges(shapes):
    stored = {name: np.ones(shape) for name, shape in shapes.items()} | {"anchor": np.ones(7)}
    model = {f"x{'x' * at}/kernel": value.T for at, value in enumerate(stored.values())}
    model["anchor"] = np.ones(7)
    draft = make_draft(watched(stored), watched(model))
    for match in {match for doubt in draft.doubts.values() for match in doubt.alternatives}:
        chosen = draft.choose([match])
        plan = pt.plan_merge(stored, model, chosen.unmatched, rules=chosen.rules())
        assert plan.ok and (plan.kept, plan.dropped) == (chosen.unmatched, chosen.dropped), plan
        assert set(match.model_names()) <= chosen.filled
