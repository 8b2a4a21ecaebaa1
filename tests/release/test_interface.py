"""A program written against a release keeps working: the interface only grows."""

import contextlib
import json
from pathlib import Path

import pytest

from tests.release import interface


@pytest.fixture(params=["0.1.0", "fe428bf"])
def released(request):
    return json.loads((Path(__file__).parent / request.param / "interface.json").read_text())


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("release")):
        interface.write_inputs()
        return interface.describe()


@pytest.mark.parametrize("part", ["names", "bases", "json", "flags"])
def test_nothing_is_gone(released, current, part):
    gone = {key: set(old) - set(current[part].get(key, ())) for key, old in released[part].items()}
    assert not {key: lost for key, lost in gone.items() if lost}


def test_each_command_exits_as_it_did(released, current):
    assert {key: current["status"][key] for key in released["status"]} == released["status"]


def test_each_call_still_works(released, current):
    now = current["signatures"]
    broken = {key: breaks(old, now.get(key)) for key, old in released["signatures"].items()}
    assert not {key: reasons for key, reasons in broken.items() if reasons}


def breaks(old, new):
    """The reasons why a call that suits the parameters `old` may not suit `new`."""
    if new is None:
        return ["it is gone"]
    old, new = parse(old), parse(new)
    reasons = []
    for name, (position, kind, default) in old.items():
        if name not in new:
            reasons.append(f"{name} is gone")
            continue
        new_position, new_kind, new_default = new[name]
        if new_kind not in (kind, "positional_or_keyword" if kind.endswith("_only") else kind):
            reasons.append(f"{name} is now {new_kind}")
        if "positional" in kind and new_position != position:
            reasons.append(f"{name} has moved")
        if default and new_default != default:
            reasons.append(f"the default of {name} has changed")
    for name, (_, kind, default) in new.items():
        if name not in old and not default and not kind.startswith("var_"):
            reasons.append(f"{name} is new and required")
    return reasons


def parse(parameters):
    words = [parameter.split(" ", 2) for parameter in parameters]
    return {name: (at, kind, default) for at, (name, kind, *default) in enumerate(words)}


@pytest.mark.parametrize(
    ("new", "works"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=None, b=1, c=2, *, d=3, **more: 0, True),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, x=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=0, *, c=2: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_a_break_is_told_from_an_addition(new, works):
    old = interface.parameters(lambda a, b=1, *, c=2: 0)
    assert (not breaks(old, interface.parameters(new))) == works
