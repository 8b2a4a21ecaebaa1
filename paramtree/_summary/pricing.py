"""The costs that a user gives to `summarize`: for operations, whole modules and loops."""

import inspect
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._core.errors import UsageError
from paramtree._core.names import patterns
from paramtree._core.names.names import quoted
from paramtree._summary.work import Work, module_label

_KEYS = ("macs", "flops", "backward_macs", "backward_flops")


class Price(NamedTuple):
    """The work of one call of a module. A pass that is None is counted from the trace."""

    forward: Work | None
    backward: Work | None


class Pricing:
    """Checks and applies `op_rules`, `module_rules` and `trip_counts`, and tracks their use."""

    def __init__(self, op_rules: Any, module_rules: Any, trip_counts: Any) -> None:
        if isinstance(trip_counts, numbers.Integral):
            trip_counts = {".*": trip_counts}
        ops = _checked("op_rules", op_rules, "a primitive or its name to a function", callable)
        self.op_rules = {str(op): function for op, function in ops.items()}
        self.module_rules = _checked(
            "module_rules",
            module_rules,
            "a class or a path to a function or None",
            lambda function: function is None or callable(function),
        )
        self.trip_counts = _checked(
            "trip_counts", trip_counts, "a module's path to a whole number", _is_whole
        )
        self._used_ops: set[str] = set()
        self._modules: set[str] = set()
        self._loops: set[str] = set()
        self._notes: dict[str, None] = {}

    def of_op(
        self, name: str, inputs: Sequence[Any], outputs: Sequence[Any], params: Mapping[str, Any]
    ) -> Work | None:
        """The user's price for one operation, or None to count it as usual."""
        if name not in self.op_rules:
            return None
        self._used_ops.add(name)
        answer = self.op_rules[name](inputs, outputs, params)
        price = _parse(answer, f"The rule for '{name}'", _KEYS[:2])
        return price.forward if price else None

    def of_module(
        self, path: str, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Price | None:
        """The price of one call, by the first match in `module_rules` or by a `flops` method."""
        names = [path, *(cls.__name__ for cls in type(module).__mro__)]
        self._modules.update(names)
        for key, function in self.module_rules.items():
            if isinstance(module, key) if isinstance(key, type) else _matches(key, names):
                answer = function(module, *args, **kwargs) if function else None
                return _parse(answer, f"The rule for {module_label(path)}", _KEYS)
        if callable(getattr(type(module), "flops", None)):
            return self._own_price(module, args, kwargs)
        return None

    def _own_price(
        self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Price | None:
        method = f"{type(module).__name__}.flops"
        if len(inspect.signature(type(module).flops).parameters) == 1:
            args, kwargs = (), {}
        try:
            return _parse(module.flops(*args, **kwargs), method, _KEYS)
        except Exception as error:
            # The method may have been written for another tool, with other arguments.
            self._notes[
                f"{method} gave no price for the module's own arguments ({type(error).__name__}), "
                "so its operations were counted instead."
            ] = None
            return None

    def trips(self, path: str) -> int | None:
        """How many times the while loops in a module run, or None if the user did not say."""
        self._loops.add(path)
        return next((int(n) for key, n in self.trip_counts.items() if _matches(key, [path])), None)

    def check_used(self) -> list[str]:
        """Raises for patterns that matched nothing in the model. Returns notes for the report."""
        if self.trip_counts and not self._loops:
            raise UsageError("trip_counts was given, but the model has no while loop. Remove it.")
        _require_matches("trip_counts", self.trip_counts, self._loops)
        _require_matches("module_rules", self.module_rules, self._modules)
        notes = list(self._notes)
        if unused := [name for name in self.op_rules if name not in self._used_ops]:
            notes.append(f"op_rules has {quoted(unused)}, which this model does not use.")
        return notes


def _checked(
    argument: str, given: Any, meaning: str, fits: Callable[[Any], bool]
) -> dict[Any, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(map(fits, given.values())):
        raise UsageError(f"{argument} is a dict from {meaning}, not {given!r}.")
    return dict(given)


def _matches(pattern: str, names: Collection[str]) -> bool:
    return bool(patterns.matching([patterns.compile_pattern(pattern)], names))


def _require_matches(argument: str, keys: Collection[Any], names: Collection[str]) -> None:
    for key in keys:
        if not isinstance(key, type) and not _matches(key, names):
            hint = patterns.no_match(patterns.compile_pattern(key), names)
            raise UsageError(f"In {argument}, {hint}")


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < float("inf")


def _is_whole(value: Any) -> bool:
    return _is_count(value) and value == int(value)


def _parse(answer: Any, who: str, keys: Sequence[str]) -> Price | None:
    """Checks what a user's function returned, and turns it into a price. `who` names it."""
    if answer is None:
        return None
    counts = answer if isinstance(answer, Mapping) else {"flops": answer}
    if not set(counts) <= set(keys) or not all(map(_is_count, counts.values())):
        raise UsageError(
            f"{who} returned {answer!r}. Return a number of FLOPs, None to count as usual, "
            f"or a dict of numbers with some of the keys {quoted(keys, len(keys))}."
        )
    return Price(_work(counts, ""), _work(counts, "backward_")) if counts else None


def _work(counts: Mapping[str, Any], prefix: str) -> Work | None:
    macs, flops = counts.get(f"{prefix}macs"), counts.get(f"{prefix}flops")
    if flops is not None:
        return Work(round(macs or 0), round(flops))
    return None if macs is None else Work.of_macs(round(macs))
