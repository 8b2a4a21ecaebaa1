import json
import pickle

import flax.linen as nn
import pytest

import paramtree as pt
from tests.models.costs import CASES, f32


class Tower(nn.Module):
    widths: tuple = (16, 16, 16, 4)
    prefix: str = "block"

    @nn.compact
    def __call__(self, x):
        for at, width in enumerate(self.widths):
            x = nn.Sequential([nn.Dense(width, parent=None)], name=f"{self.prefix}{at}")(x)
        return x


def table_of(summary):
    return str(summary).split("\n\n")[1]


def test_only_blocks_that_are_alike_are_folded():
    assert table_of(pt.summarize(Tower(), f32(8, 16), backward=False)) == (
        "module                                 output     params    MACs   FLOPs\n"
        "Tower                                  f32[8,4]      884  6.66 k  13.7 k\n"
        "  block{0..2} (Sequential, each of 3)  f32[8,16]     272  2.05 k  4.22 k\n"
        "    layers_0 (Dense)                   f32[8,16]     272  2.05 k  4.22 k\n"
        "  block3 (Sequential)                  f32[8,4]       68     512  1.06 k\n"
        "    layers_0 (Dense)                   f32[8,4]       68     512  1.06 k"
    )


@pytest.mark.parametrize(("depth", "rows"), [(0, 1), (1, 3), (2, 5)])
def test_depth_limits_the_text_and_not_the_data(depth, rows):
    summary = pt.summarize(Tower(), f32(8, 16), depth=depth, backward=False)
    assert len(table_of(summary).splitlines()) == 1 + rows
    assert len(summary.modules) == 9


def test_the_text_fits_100_columns_and_states_its_convention():
    case = CASES["vit_b16_scan_remat"]
    for summary in (
        pt.summarize(case.make(), *case.inputs),
        pt.summarize(Tower(prefix="a_long_name" * 6), f32(100, 100, 100, 100, 100, 16)),
    ):
        assert max(map(len, str(summary).splitlines())) <= 100
        assert "FLOPs are 2 x MACs plus" in str(summary)


def test_the_data_survives_json_and_pickle():
    summary = pt.summarize(Tower(), f32(8, 16))
    data = json.loads(json.dumps(summary.to_dict(), allow_nan=False))
    assert data["total"]["macs"] == data["modules"][0]["macs"] == 8 * 16 * (3 * 16 + 4)
    assert [module["path"] for module in data["modules"][:3]] == ["", "block0", "block0/layers_0"]
    assert (data["unsupported"], data["complete"]) == ([], True)
    assert pickle.loads(pickle.dumps(summary)) == summary


def test_an_unknown_path_names_the_nearest():
    with pytest.raises(KeyError, match="nearest names are 'block0'"):
        pt.summarize(Tower(), f32(8, 16))["blok0"]


def test_a_modules_name_stays_text():
    summary = pt.summarize(Tower(prefix="<img src=x>\x1b"), f32(8, 16))
    assert "\x1b" not in str(summary)
    assert "<img" not in summary._repr_html_()
    assert "Where the forward FLOPs go" in summary.to_html()
