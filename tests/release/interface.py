"""Describes the public interface of whichever paramtree is imported, as plain data."""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import runpy
import sys
from collections.abc import Mapping
from unittest import mock

import numpy as np

import paramtree as pt

COMMANDS = ["show", "diff", "check", "history", "suggest", "convert", "demo"]
RUNS = [
    "--version",
    "show a.npz --stats --depth 1 --fold --only .* --json",
    "show a.npz --html page.html",
    "show absent.npz",
    "show a.npz --no-such-flag",
    "diff a.npz a.npz",
    "diff a.npz b.npz --all --json",
    "diff a.npz b.npz --only up/.* --atol 9 --rtol 0.5",
    "diff a.npz b.npz --only up/.* --no-values",
    "diff a.npz b.npz --only ln/.* --rules rename.toml",
    "diff a.npz absent.npz",
    "check a.npz",
    "check nan.npz --json",
    "history healthy --depth 1 --only .*",
    "history diverged --json",
    "suggest a.npz b.npz",
    "suggest a.npz b.npz --json",
    "convert a.npz c.safetensors --dtype bfloat16 --only up/.*",
    "convert a.npz nan.npz",
    "convert a.npz c --format npz --like a.npz --overwrite",
]
_A = {"up/kernel": np.ones((2, 3)), "norm/scale": np.arange(5.0), "head/bias": np.ones(4)}
_B = {"up/kernel": np.full((2, 3), 2.0), "ln/scale": np.arange(5.0), "head/bias": np.ones(2)}
_NAN = _A | {"up/kernel": np.full((2, 3), np.nan)}


def write_inputs():
    """Writes the files that the other functions read, into the current directory."""
    for name, tree in {"a.npz": _A, "b.npz": _B, "nan.npz": _NAN}.items():
        np.savez(name, **tree)
    for run, last in {"healthy": _A, "diverged": _NAN}.items():
        pt.save(f"{run}/1", pt.tree_unflatten(_A.items()))
        pt.save(f"{run}/2", pt.tree_unflatten(last.items()))
    with open("rename.toml", "w") as file:
        file.write('[[rule]]\nkind = "rename"\npattern = "norm/scale"\nreplacement = "ln/scale"')


def run(command):
    """Runs `python -m paramtree` in this process, and returns its exit status and its output."""
    out = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["paramtree", *command.split()]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        try:
            runpy.run_module("paramtree", run_name="__main__")
        except SystemExit as stop:
            return stop.code or 0, out.getvalue()
    return 0, out.getvalue()


def parameters(function):
    """Each public parameter as "name kind" or "name kind default"."""
    described = []
    for p in inspect.signature(function).parameters.values():
        if p.name != "self" and not p.name.startswith("_"):
            default = "<function>" if callable(p.default) else repr(p.default)
            default = re.sub(r"<.* at 0x\w+>", "<sentinel>", default)
            words = [p.name, p.kind.name.lower()]
            described.append(" ".join(words if p.default is p.empty else [*words, default]))
    return described


def key_paths(value, prefix=""):
    """Every key in some JSON, spelled as in `.leaves[].name`."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    if isinstance(value, dict):
        below = [{f"{prefix}.{k}"} | key_paths(v, f"{prefix}.{k}") for k, v in value.items()]
        return set().union(*below)
    return set()


def _results():
    """An example of each object that a public function returns."""
    model = pt.tree_unflatten(_B.items())
    checkpoint = pt.open_checkpoint("a.npz")
    return {
        "open_checkpoint()": checkpoint,
        "overview()": pt.overview("a.npz", stats=True, depth=1),
        "diff()": pt.diff("a.npz", "b.npz"),
        "check()": pt.check("nan.npz"),
        "history()": pt.history("diverged"),
        "suggest_rules()": pt.suggest_rules("a.npz", model),
        "plan_merge()": pt.plan_merge("a.npz", model),
        "verify()": pt.verify(
            lambda x: 2 * x @ x, lambda x: x @ x, np.eye(4, dtype=np.float32) + 1
        ),
        "summarize()": pt.summarize(lambda x: (x @ x).sum(), np.ones((2, 2), np.float32)),
    }


def _errors():
    """An example of each kind of error, and of the classes by which it can be caught."""
    calls = {
        "missing path": lambda: pt.load("absent.npz"),
        "no checkpoint": lambda: pt.load("rename.toml"),
        "mismatch": lambda: pt.merge_params("a.npz", _B),
        "bad pattern": lambda: pt.Drop("("),
        "unknown name": lambda: pt.tree_get({"a": 1}, "b"),
        "existing file": lambda: pt.save("a.npz", _A),
        "unreadable rules": lambda: pt.read_rules("."),
        "not the same": lambda: pt.assert_same("a.npz", "b.npz"),
    }
    errors = {}
    for name, call in calls.items():
        try:
            call()
        except Exception as error:
            errors[name] = error
    return errors


def _public_bases(cls):
    named = [c for c in cls.__mro__[:-1] if c.__module__ == "builtins" or hasattr(pt, c.__name__)]
    return sorted(c.__name__ for c in named)


def _is_ours(value):
    return type(value).__module__.startswith("paramtree")


def _add_members(path, value, found, depth=3):
    """Adds the attributes and methods of an object, and of those that it holds."""
    if _is_ours(value) and depth:
        inherited = dir(tuple) if isinstance(value, tuple) else []
        for name in dir(value):
            if (name[0] == "_" and name not in ("_repr_html_", "__getitem__")) or name in inherited:
                continue
            member = getattr(value, name)
            found["names"].setdefault(path, set()).add(name)
            if inspect.ismethod(member) and name[0] != "_":
                found["signatures"][f"{path}.{name}"] = parameters(member)
            else:
                _add_members(f"{path}.{name}", member, found, depth - 1)
    if isinstance(value, Mapping | list) or type(value) is tuple:
        for item in value.values() if isinstance(value, Mapping) else value:
            _add_members(f"{path}[]", item, found, depth)


def describe():
    """The whole interface. Call `write_inputs` first."""
    found = {key: {} for key in ("names", "signatures", "bases", "json", "flags", "status")}
    for module in (pt, pt.layers, pt.parameter_overview):
        found["names"][module.__name__] = set(module.__all__)
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if isinstance(value, type) and issubclass(value, Exception):
                found["bases"][path] = _public_bases(value)
            elif callable(value):
                found["signatures"][path] = parameters(value)
                if dataclasses.is_dataclass(value):
                    fields = dataclasses.fields(value)
                    found["names"][path] = {f.name for f in fields if f.name[0] != "_"}
    found["signatures"]["paramtree.FormatError"] = parameters(pt.FormatError)
    found["signatures"]["paramtree.MismatchError"] = parameters(pt.MismatchError)
    for path, result in _results().items():
        _add_members(path, result, found)
        if hasattr(result, "to_dict"):
            found["json"][path] = key_paths(result.to_dict())
    for name, error in _errors().items():
        found["bases"][name] = _public_bases(type(error))
        found["names"][name] = {key for key in vars(error) if key[0] != "_"}
    for command in COMMANDS:
        usage = run(f"{command} --help")[1].split("\n\n")[0]
        found["flags"][command] = set(re.findall(r"--[a-z-]+", usage))
    for command in RUNS:
        found["status"][command], out = run(command)
        if "--json" in command:
            found["json"][command] = key_paths(json.loads(out))
    return json.loads(json.dumps(found, default=sorted))
