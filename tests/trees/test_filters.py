"""NNX filters and `all_but` stand wherever a regex does."""

import pytest
from flax import nnx

import paramtree as pt
from tests.support import assert_bits, filled, flat


class Adapted(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs) for _ in range(2)])
        self.norm = nnx.BatchNorm(4, rngs=rngs)


FILTERS = [
    nnx.LoRAParam,
    nnx.Not(nnx.LoRAParam),
    nnx.All(nnx.Param, nnx.PathContains(1)),
    (nnx.BatchStat, nnx.LoRAParam),
    lambda path, _: path[-1] == "bias",
]


@pytest.mark.parametrize("pattern", FILTERS)
@pytest.mark.parametrize("form", [lambda model: model, nnx.state])
def test_a_filter_picks_what_nnx_does(pattern, form):
    names = {leaf.name for leaf in pt.overview(form(Adapted(0)), only=pattern).leaves}
    assert names == flat(nnx.state(Adapted(0), pattern)).keys()


def test_a_base_and_then_its_adapter_load_from_files(tmp_path):
    trained = Adapted(0)
    pt.save(tmp_path / "base", nnx.state(trained, nnx.Not(nnx.LoRAParam)))
    pt.save(tmp_path / "adapter", nnx.state(trained, nnx.LoRAParam))
    model = pt.merge_params(tmp_path / "base", Adapted(1), nnx.LoRAParam)
    assert_bits(nnx.state(model, nnx.LoRAParam), nnx.state(Adapted(1), nnx.LoRAParam))
    model = pt.merge_params(tmp_path / "adapter", model, pt.all_but(nnx.LoRAParam))
    assert_bits(nnx.state(model), nnx.state(trained))


def test_all_but_takes_regexes_on_boxed_names_in_a_file(tmp_path):
    pt.save(tmp_path / "w", nnx.state(Adapted(0)))
    leaves = pt.overview(tmp_path / "w", only=pt.all_but("layers/.*", ["norm/(mean|var)"])).leaves
    assert [leaf.name.removesuffix("/value") for leaf in leaves] == ["norm/bias", "norm/scale"]


def test_masks_take_filters():
    state = nnx.state(Adapted(0))
    lora, rest = map(flat, pt.make_mask_trees(state, [nnx.LoRAParam, pt.all_but("norm/.*")]))
    assert {name for name in lora if lora[name]} == flat(nnx.state(state, nnx.LoRAParam)).keys()
    assert {name.rpartition("/")[2] for name in rest if rest[name]} == {"bias", "kernel"}


@pytest.mark.parametrize(
    ("tree", "pattern", "cause"),
    [
        (filled({"w": (2,)}), nnx.Not(nnx.LoRAParam), "no NNX variables"),
        (filled({"head/w": (2,)}), pt.all_but("haed/.*"), "did you mean"),
        (filled({"w": (2,)}), pt.all_but("w"), r"all_but\('w'\) picks no leaf"),
        (Adapted(0), nnx.Cache, "Cache picks no leaf"),
        (Adapted(0), pt.all_but(nnx.PathContains("nrom")), "picks no variable"),
        (Adapted(0), "a{99999999999}", "too large"),
    ],
)
def test_a_filter_that_cannot_be_meant_is_refused(tree, pattern, cause):
    with pytest.raises(pt.UsageError, match=cause):
        pt.overview(tree, only=pattern)
