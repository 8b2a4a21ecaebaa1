"""Copies of a port's source, each with one small mistake."""

import ast
import copy
import importlib.util
import itertools
import random
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

Statement = ast.Assign | ast.AugAssign | ast.Return
Changes = Callable[[Statement, Sequence[str]], Iterator[ast.AST]]
"""Yields other versions of a statement, given the variables that were assigned before it."""

_OPPOSITES: dict[type, type] = {ast.Add: ast.Sub, ast.Mult: ast.Div}
_OPPOSITES |= {ast.Lt: ast.LtE, ast.Gt: ast.GtE}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
_FOLDER = tempfile.TemporaryDirectory()
_NUMBERS = itertools.count()


class Mutant(NamedTuple):
    module: ModuleType
    line: int
    text: str
    """What stands on that line now."""


def lines_that_run(module: ModuleType, call: Callable[[], Any]) -> set[int]:
    """Returns the lines of a module that a call runs, other than those that build layers."""
    seen = set()

    def trace(frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        if code.co_filename != module.__file__ or code.co_name in ("setup", "__init__"):
            return None
        seen.add(frame.f_lineno)
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return seen


def slips(statement: Statement, variables: Sequence[str]) -> Iterator[ast.AST]:
    """Leaves a statement out, or changes one operator, number, pair or variable in it."""
    if isinstance(statement, ast.Assign):
        read = {node.id for node in ast.walk(statement.value) if isinstance(node, ast.Name)}
        if ast.unparse(statement.targets[0]) in read:
            yield ast.Pass()
    for at in range(len(list(ast.walk(statement)))):
        changed = copy.deepcopy(statement)
        if _change(list(ast.walk(changed))[at], variables):
            yield changed


def _change(node: ast.AST, variables: Sequence[str]) -> bool:
    """Changes a node in place. Returns whether it is of a kind that can be changed."""
    match node:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) if type(op) in _OPPOSITES:
            node.op = _OPPOSITES[type(op)]()
        case ast.Compare(ops=[comparison, *_]) if type(comparison) in _OPPOSITES:
            node.ops[0] = _OPPOSITES[type(comparison)]()
        case ast.Constant(value=int(number)) if not isinstance(number, bool):
            node.value = number + 1
        case ast.Constant(value=float(factor)):
            node.value = factor * 2
        case ast.Tuple(elts=[_, _], ctx=ast.Load()) | ast.List(elts=[_, _], ctx=ast.Load()):
            node.elts.reverse()
        case ast.Name(id=name, ctx=ast.Load()) if name in variables and len(variables) > 1:
            node.id = variables[variables.index(name) - 1]  # The one that was made just before.
        case _:
            return False
    return True


def stopped_gradient(statement: Statement, _: Sequence[str]) -> Iterator[ast.AST]:
    """Stops the gradient of what a statement assigns."""
    if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
        stopped = f"__import__('jax').lax.stop_gradient({ast.unparse(statement.value)})"
        yield ast.parse(f"{statement.targets[0].id} = {stopped}")


def mutants(
    module: ModuleType, ran: Collection[int], seed: int, changes: Changes
) -> Iterator[Mutant]:
    """Yields copies of a module with one of the lines that `ran` changed, in a random order."""
    source = Path(str(module.__file__)).read_text()
    lines, found = source.splitlines(), []
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef):
            continue
        variables: list[str] = []
        statements = [node for node in ast.walk(function) if isinstance(node, Statement)]
        for statement in sorted(statements, key=lambda node: node.lineno):
            starts_its_line = not lines[statement.lineno - 1][: statement.col_offset].strip()
            if statement.lineno in ran and statement.value is not None and starts_its_line:
                found += [(statement, ast.unparse(new)) for new in changes(statement, variables)]
                variables += [name for name in _assigned(statement) if name not in variables]
    random.Random(seed).shuffle(found)
    for statement, text in found:
        first, last = statement.lineno, statement.end_lineno or statement.lineno
        changed = list(lines)
        changed[first - 1 : last] = [" " * statement.col_offset + text, *[""] * (last - first)]
        yield Mutant(_imported(module, "\n".join(changed)), first, text)


def _assigned(statement: Statement) -> list[str]:
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _imported(module: ModuleType, source: str) -> ModuleType:
    """Imports other source as a sibling of a module."""
    path = Path(_FOLDER.name, f"{Path(str(module.__file__)).stem}_{next(_NUMBERS)}.py")
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(f"{module.__package__}.{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = copied = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copied)
    return copied
