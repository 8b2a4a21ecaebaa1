"""`resume`: a merge of the parameters, which the rest of a train state follows."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves.checkpoint import IN_MEMORY, Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import natural_order, quoted
from paramtree._core.names.patterns import AllBut, Patterns, as_regexes, listed, matching
from paramtree._core.runtime import logs
from paramtree._core.runtime.imports import is_instance
from paramtree._core.runtime.processes import (
    is_collective,
    require_agreement,
    require_same_values,
    together,
)
from paramtree._core.units import plural
from paramtree._merge.merge_params import (
    carry_out,
    fitting_plan,
    make_request,
    resized_with,
    trace_init,
)
from paramtree._merge.plan import Request, needing_init, plan_leaves
from paramtree._merge.report import MergePlan
from paramtree._rendering.blocks import Block, Line, Sign, Table
from paramtree._rendering.cuts import name_rows
from paramtree._rendering.text import to_text
from paramtree._resume.anatomy import Anatomy, Quantity, ends_in, owner_of
from paramtree._resume.counters import pair_rest
from paramtree._resume.hyperparameters import find_hyperparameters, is_named_as_one
from paramtree._resume.moments import Mover, NoMeaningError, probes, start_of
from paramtree._rules.alignment import Alignment, align
from paramtree._rules.basic.rules import Rule, python_string
from paramtree._rules.writing.name_templates import exact_patterns
from paramtree._sources import is_tree, need_values, opened
from paramtree._trees.arrays import as_leaf
from paramtree._trees.model_tree import OpenTree, open_tree

State = TypeVar("State")

_MOST_ROWS = 6
_STORED = " (stored)"
_MOVED, _GROWN, _ANEW = "Moved", "Resized, with what fits kept", "Started anew"
_OWN, _LEFT_OUT = "Kept as the code sets them", "Left out"
_SIGNS: Mapping[str, Sign] = {_MOVED: "~", _GROWN: "~", _ANEW: "-", _OWN: "-", _LEFT_OUT: "+"}


def resume(
    loaded: Any,
    state: State,
    dont_load: Patterns | None = (),
    *,
    rules: Rule | Iterable[Rule] = (),
    init_fn: Callable[[], Any] | None = None,
) -> State:
    """Restores a whole train state, also after the model or the optimizer has changed.

    Whatever mirrors the parameters follows their rules: moments, traces, accumulators, an EMA.
    Counters and RNG state continue, and hyperparameters stay as the code sets them. What does not
    fit raises a `MismatchError` that gives the fix.

    Args:
      loaded: The stored state: a checkpoint's path or URL, an open checkpoint, or a tree.
      state: The new state, such as a `TrainState`, or a dict of an NNX model and its optimizer. It
        may be abstract. The result has its structure, dtypes and shardings.
      dont_load: Patterns for the parameters that start anew, or that only one side has, by their
        names inside the parameter tree. Any other part of the state goes by its whole name.
      rules: How the stored parameters become the new ones, by their names inside that tree.
      init_fn: Returns the whole initialised state. Needed if abstract leaves stay at init.

    >>> import numpy as np, optax, paramtree as pt
    >>> def make(name):
    ...     params = {name: np.ones(2, "float32")}
    ...     return {"params": params, "opt_state": optax.trace(0.9).init(params)}
    >>> stored = make("old") | {"opt_state": optax.TraceState({"old": np.full(2, 7.0)})}
    >>> resume(stored, make("new"), rules=pt.Rename("old", "new"))["opt_state"].trace
    {'new': Array([7., 7.], dtype=float32)}
    """
    if not is_tree(state):
        raise UsageError("`state` is the new train state. The checkpoint goes first, as `loaded`.")
    shared = is_collective(state)
    with contextlib.ExitStack() as stack:
        with together(shared):
            tree, source = open_tree(state, "the state"), stack.enter_context(opened(loaded))
            need_values(source.leaves)
            if source.origin.format == "equinox":  # It has no names, so it takes the state's.
                leaves = align(source, tree.checkpoint, ()).checked_leaves()
                source = Checkpoint(leaves, dataclasses.replace(source.origin, format="named"))
            is_module = is_instance(state, "flax.nnx", "Module")
            job = _Resumption(source, tree, init_fn, shared, is_module)
            job.fates[_OWN] |= find_hyperparameters(state, job.new)
            request = job.model_request(rules, dont_load)
            merge = fitting_plan(request) if job.new.model or request.rules else None
        if shared:
            require_agreement("steps or rules", (source.origin.step, request.rules))
            require_same_values({n: x for n, x in source.items() if not x.is_global()})
        suppliers = job.follow(request, *merge) if merge else {}
        job.continue_rest(suppliers, changed=bool(request.rules))
        values = job.load() | job.strings()
    logs.log(job.summary())
    return tree.rebuild(values)  # type: ignore[no-any-return]


class _Resumption:
    """Collects the leaves of the new state, under whole names, and what became of each."""

    def __init__(
        self,
        source: Checkpoint,
        tree: OpenTree,
        init_fn: Callable[[], Any] | None,
        shared: bool,
        is_module: bool,
    ) -> None:
        self.source, self.tree, self.init_fn, self.shared = source, tree, init_fn, shared
        self.new, self.old = Anatomy(tree.checkpoint, is_module), Anatomy(source)
        if self.old.leaves.keys() & self.new.leaves.keys() and is_module:  # It was saved alone.
            self.old = Anatomy(source, is_module)
        self.spelled = tree.checkpoint.bare.inverse()
        self.leaves: dict[str, Leaf] = {}
        """What the new state gets. A stored leaf that lacks the place it needs is here too."""
        self.fates: dict[str, set[str]] = defaultdict(set)
        self.excused: set[str] = set()
        """What `dont_load` names outside the model."""
        self.inits: dict[str, Any] = {}

    def model_request(self, rules: Rule | Iterable[Rule], dont_load: Patterns | None) -> Request:
        """Asks for the merge of the models, and takes the patterns that are for other parts."""
        old, new, settings = self.old, self.new, self.tree.settings()
        own = {name for name, whole in new.model.items() if whole in settings}
        self.fates[_OWN] |= settings
        origin = dataclasses.replace(self.source.origin, combined=True)  # It has no subtrees.
        source = _model_of(old, dataclasses.replace(self.source, origin=origin), own)
        model = _model_of(new, self.tree.checkpoint, own)
        parameters = [*old.model, *new.model, *old.model.values(), *new.model.values()]
        inner = []
        for pattern in listed(dont_load or ()):
            is_filter = callable(pattern) or isinstance(pattern, AllBut)  # Those are the model's.
            regexes = [] if is_filter else as_regexes(pattern, parameters, model, source)
            others = matching(regexes, [*old.leaves, *new.leaves, *self.tree.checkpoint.strings])
            if matching(regexes, parameters) or not others:
                inner.append(pattern)
                others &= {*old.rest, *new.rest}  # The mirrors follow their parameters.
            self.excused |= others
        request = make_request(source, model, None, rules, inner, (), self.init_fn)
        if (request.rules or inner) and not (old.model and new.model):
            raise UsageError(
                "Rules and dont_load go by the parameters, and there are none here. Resume the "
                "model and its optimizer together, as {'model': model, 'optimizer': optimizer}."
            )
        return dataclasses.replace(request, resuming=True, match_dtype=True)

    def follow(self, request: Request, plan: MergePlan, aligned: Alignment) -> dict[str, set[str]]:
        """Takes the parameters and their mirrors. Returns the suppliers that `pair_rest` needs."""
        old, new = self.old, self.new
        needed = [new.model[name] for name in needing_init(plan.kept, plan.resized, aligned)]
        is_same = not (request.rules or plan.kept or self.excused)
        is_same &= all(x.keys() <= old.mirrors.get(q, {}).keys() for q, x in new.mirrors.items())
        probed = {} if is_same else {q: self._probes(q) for q in new.mirrors}
        self._initialise([*needed, *(x for pairs in probed.values() for p in pairs for x in p)])
        params = {name: self._initial(whole) for name, whole in new.model.items()}
        for name in plan.loaded:
            whole, params[name] = new.model[name], aligned.made[name]
            if name in plan.resized:
                init = self.inits.get(self.spelled[whole])
                params[name] = resized_with(init, name, aligned, new.leaves[whole].dtype_name)
            self._take(whole, params[name], old.model[plan.sources[name][0]], name in plan.resized)
        self.fates[_ANEW].update(new.model[name] for name in plan.kept if name in new.model)
        read = {stored for name in plan.loaded for stored in plan.sources[name]}
        self.fates[_LEFT_OUT].update(old.model[name] for name in request.source.keys() - read)
        suppliers: dict[str, set[str]] = defaultdict(set)
        refused: dict[str, tuple[str, str]] = {}
        for quantity in new.mirrors:
            names = old.mirrors.get(quantity, {})
            stored = {n: old.leaves[x] for n, x in names.items() if x not in self.excused}
            pairs = probed.get(quantity, ())
            start = start_of([(self._initial(a), self._initial(b)) for a, b in pairs])
            loaded = set(plan.loaded)
            mover = Mover(old, new, quantity, request, aligned, params, loaded, stored, start)
            with together(self.shared and not any(x.is_global() for x in stored.values())):
                refused |= self._mirror(mover, suppliers)
        self._refuse(refused)
        self._check_counts(suppliers)
        self._account_for_unmatched_mirrors()
        return suppliers

    def _mirror(self, mover: Mover, suppliers: dict[str, set[str]]) -> dict[str, tuple[str, str]]:
        """Takes one quantity. Returns the parameter and the cause for each leaf that is refused."""
        old, new = self.old, self.new
        stored, targets = old.mirrors.get(mover.quantity, {}), new.mirrors[mover.quantity]
        moved, refused, unread = {}, {}, set(stored.values())
        for name, whole in targets.items():
            sources = [] if whole in self.excused else [stored[x] for x in mover.sources(name)]
            if not sources:
                continue
            try:
                moved[name] = mover.moved(name, new.leaves[whole])
            except NoMeaningError as error:
                refused[whole] = name, str(error)
                continue
            unread.difference_update(sources)
            self._take(whole, moved[name], sources[0], name in mover.alignment.resized)
            owners = {owner_of(old.places[source].mirror) for source in sources}
            suppliers[owner_of(new.places[whole].mirror)] |= owners
        self.fates[_LEFT_OUT] |= unread
        for name, whole in targets.items():
            if name not in moved and not refused:
                self.fates[_ANEW].add(whole)
                leaf = mover.started(name, new.leaves[whole], moved)
                if leaf is not None and not leaf.abstract:
                    self.leaves[whole] = leaf
                    if leaf is mover.params[name]:  # The merge then gives each its own array.
                        self.leaves.setdefault(new.model[name], leaf)
                if moved:  # Even a partition that is wholly new goes on at the run's count.
                    suppliers.setdefault(owner_of(new.places[whole].mirror), set())
        return refused

    def _refuse(self, refused: Mapping[str, tuple[str, str]]) -> None:
        """Raises for the moments that rules have no meaning for."""
        if not refused:
            return
        names, parameters = natural_order(refused), {name for name, _ in refused.values()}
        places = self.new.places
        moments = [x for x in places if places[x].parameter in parameters]
        moments = [x for x in moments if x in refused or self.new.in_optimizer(x)]
        raise MismatchError(
            f"{quoted(names, 1)} cannot follow the rules: {refused[names[0]][1]}. To keep the "
            f"weights and start their moments anew, add:\n{self._excuse(moments)}"
        )

    def _check_counts(self, suppliers: Mapping[str, Collection[str]]) -> None:
        """Raises if moments that have had different numbers of updates would share one count."""
        for owner, owners in suppliers.items():
            names = [f"{x}count" for x in sorted(owners) if f"{x}count" in self.old.leaves]
            if names[1:] and len({self.old.leaves[name].read().tobytes() for name in names}) > 1:
                moments = [name for name in self.new.places if name.startswith(owner)]
                raise MismatchError(
                    f"{quoted(names)} differ, so their moments cannot share one count. Keep them "
                    f"in separate partitions, or start them anew with:\n{self._excuse(moments)}"
                )

    def _account_for_unmatched_mirrors(self) -> None:
        """Lets an optimizer gain quantities or lose them, but not both: one may be the other."""
        old, new = self.old, self.new

        def only_in(ours: Anatomy, theirs: Anatomy) -> set[str]:
            lone = [x for quantity, x in ours.mirrors.items() if quantity not in theirs.mirrors]
            return {name for names in lone for name in names.values()}

        lost, gained = only_in(old, new), only_in(new, old) - self.excused
        self.fates[_LEFT_OUT] |= lost
        is_replaced = any(map(new.in_optimizer, gained))
        if is_replaced and not any(map(old.in_optimizer, old.leaves)):
            raise MismatchError(
                "The checkpoint has no optimizer state to resume. Pass the whole state's path, or "
                "load weights alone with merge_params. To start the optimizer anew, add:\n"
                + self._excuse([*filter(new.in_optimizer, new.leaves)])
            )
        for name in lost - self.excused:
            if is_replaced or not old.in_optimizer(name):
                self._leave_over(name)

    def continue_rest(self, suppliers: Mapping[str, Collection[str]], changed: bool) -> None:
        """Takes the counters and all else. `changed` says whether there are any rules."""
        old, new = self.old, self.new
        pairs, used, blind = pair_rest(old, new, suppliers), set(), []
        moved = {name for name, whole in new.model.items() if whole in self.fates[_MOVED]}
        # A second model goes by name, and so its moments stay with their weights.
        second = Anatomy(
            Checkpoint({name: new.leaves[name] for name in new.rest}, self.source.origin)
        )
        for name in new.rest:
            stored = None if name in self.excused else pairs.get(name)
            if name in self.fates[_OWN]:
                used.add(name)
            elif stored is not None and stored not in self.excused:
                self._take(name, old.leaves[stored], stored)
                used.add(stored)
                is_opaque = new.is_bulk(name) and name not in second.places
                if changed and (is_opaque or ends_in(name, moved)):
                    blind.append(name)
            elif stored is not None or name in self.excused or _is_number(name, new):
                self.fates[_ANEW].add(name)
        if blind:
            raise MismatchError(
                f"The rules cannot reach what does not mirror the parameters: {quoted(blind, 1)}. "
                "If that is another model's, resume each model apart. To start it anew, add:\n"
                f"{self._excuse(blind)}"
            )
        for name in set(old.rest) - used:
            self.fates[_LEFT_OUT].add(name)
            is_spare = _is_number(name, old) or is_named_as_one(name, old.leaves[name])
            if not (is_spare or name in self.excused):
                self._leave_over(name)

    def load(self) -> dict[str, Any]:
        """Merges what has been collected into the state, and returns its new values by name."""
        kept = (self.fates[_ANEW] | self.fates[_OWN]) - self.leaves.keys()
        model = {self.spelled[n]: x for n, x in self.new.leaves.items() if n not in kept}
        source = {self.spelled[name]: leaf for name, leaf in self.leaves.items()}
        request = Request(
            source=Checkpoint(source, self.source.origin),
            model=Checkpoint(model, self.tree.checkpoint.origin),
            tree=self.tree,
            match_dtype=True,
            can_init=True,
            resuming=True,
        )
        plan, alignment = plan_leaves(request)
        if not plan.ok:
            odd = [*plan.missing, *plan.unexpected, *plan.mismatched]
            fix = [Line("Rules reach only the parameters. To do without these, add:")]
            fix.append(Line(self._excuse([x.removesuffix(_STORED) for x in odd]), "code"))
            plan = dataclasses.replace(plan, _fix=fix if odd else ())
            raise MismatchError(str(plan), plan)
        # The plan keeps what its model lacks, and also RNG state that is new.
        kept_too = {self.tree.checkpoint.bare[name] for name in plan.kept} & self.new.leaves.keys()
        self.fates[_ANEW] |= kept_too - kept
        self._initialise(kept_too)
        return carry_out(plan, alignment, request, self.inits, check_nan=True, shared=self.shared)

    def strings(self) -> dict[str, str]:
        """Returns the stored text that the state has a place for, such as a place in the data."""
        stored, names = self.source.strings, self.tree.checkpoint.strings.keys() - self.excused
        places = {name: self.new.name_in(self.old, name) for name in names}
        return {name: stored[place] for name, place in places.items() if place in stored}

    def summary(self) -> str:
        """Says what was kept, moved and started anew."""
        fates, total = self.fates, len(self.new.leaves)
        same = total - len(fates[_MOVED] | fates[_GROWN] | fates[_ANEW] | fates[_OWN])
        origin = self.source.origin if self.source.origin.format != IN_MEMORY else "the checkpoint"
        blocks: list[Block] = [
            Line(f"Resumed {origin}: {same:,} of {plural(total, 'leaf')} are kept as they were.")
        ]
        for fate, sign in _SIGNS.items():
            within = self.old.leaves if fate == _LEFT_OUT else self.new.leaves
            if fates[fate]:
                rows = name_rows(sign, fates[fate], within, _MOST_ROWS)
                blocks += [Line(f"{fate}:"), Table("<<", rows)]
        return to_text(blocks)

    def _take(self, name: str, leaf: Leaf, stored: str, is_resized: bool = False) -> None:
        self.leaves[name] = leaf
        if is_resized:
            self.fates[_GROWN].add(name)
        elif name != stored or leaf is not self.old.leaves[stored]:
            self.fates[_MOVED].add(name)

    def _leave_over(self, name: str) -> None:
        """Has `load` report a stored leaf that finds no place, even if its name is still in use."""
        self.leaves[name + _STORED if name in self.new.leaves else name] = self.old.leaves[name]

    def _probes(self, quantity: Quantity) -> list[tuple[str, str]]:
        """Names a few parameters whose init values are to be had, each with its quantity."""
        new, names = self.new, self.new.mirrors[quantity]
        leaves = {
            name: new.leaves[whole]
            for name, whole in names.items()
            if self.init_fn
            or not (new.leaves[whole].abstract or new.leaves[new.model[name]].abstract)
        }
        return [(new.model[name], names[name]) for name in probes(leaves)]

    def _initial(self, name: str) -> Leaf:
        return as_leaf(name, self.inits.get(self.spelled[name])) or self.new.leaves[name]

    def _initialise(self, names: Iterable[str]) -> None:
        """Computes the init values of those leaves that are abstract."""
        abstract = {self.spelled[name] for name in names if self.new.leaves[name].abstract}
        needed = natural_order(abstract - self.inits.keys())
        if needed and self.init_fn is None:
            raise MismatchError(
                f"The state is abstract, so it has no value for {quoted(needed)}, which must come "
                "from the code. Pass init_fn, a function that returns the new state."
            )
        with together(self.shared):
            programs = trace_init(self.init_fn, self.tree, needed)
        for program in programs:
            self.inits |= program()

    def _excuse(self, names: Collection[str]) -> str:
        """Writes the `dont_load` argument for some whole names."""
        patterns = exact_patterns(set(names), self.old.leaves.keys() | self.new.leaves.keys())
        return f"  dont_load=[{', '.join(map(python_string, patterns))}]"


def _is_number(name: str, state: Anatomy) -> bool:
    """Says whether a leaf is one of an optimizer's numbers, which come and go with its chain."""
    return state.in_optimizer(name) and not state.is_bulk(name)


def _model_of(state: Anatomy, whole: Checkpoint, without: Collection[str]) -> Checkpoint:
    """Returns the model within a state, under its own names, for filters to pick from too."""

    def pick(wanted: Any) -> set[str]:
        picked = {whole.bare[name] for name in whole.pick(wanted)} if whole.pick else set()
        return {name for name, whole_name in state.model.items() if whole_name in picked}

    leaves = {name: state.leaves[x] for name, x in state.model.items() if name not in without}
    return Checkpoint(leaves, whole.origin, pick=pick if whole.pick else None)
