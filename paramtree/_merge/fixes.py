"""Adds to a plan that does not fit what to do about it."""

import dataclasses
import re

from paramtree._core.checkpoint import IN_MEMORY
from paramtree._core.names import natural_order, quoted
from paramtree._core.patterns import compile_pattern, matching
from paramtree._merge.plan import Request, plan_leaves
from paramtree._merge.report import MergePlan
from paramtree._rules.alignment import Alignment
from paramtree._rules.rules import Drop, Rename
from paramtree._suggest.exact_patterns import exact_patterns
from paramtree._suggest.report import Suggestion
from paramtree._suggest.suggest_rules import suggest
from paramtree._suggest.wrappers import Wrapper


def make_plan(request: Request) -> tuple[MergePlan, Alignment]:
    plan, alignment = plan_leaves(request)
    if plan.missing or plan.unexpected or plan.mismatched:
        return _with_suggestion(plan, alignment, request), alignment
    if plan.ok or plan.problems:
        return plan, alignment
    return dataclasses.replace(plan, _advice=[_why_nothing(request)]), alignment


def _with_suggestion(plan: MergePlan, alignment: Alignment, request: Request) -> MergePlan:
    """A suggestion is offered only once it is seen to fit."""
    given, wanted = alignment.given, alignment.wanted
    # A rule added at the end cannot touch what a Map has made.
    mapped = {name for name, e in given.items() if e.rule and not isinstance(e.rule, Rename)}
    settled = mapped | plan.reasons.keys()
    stored = {name: leaf for name, leaf in alignment.made.items() if name not in settled}
    model = {name: leaf for name, leaf in wanted.items() if name not in settled}
    drafted, draft = suggest(stored, model, given.keys() - stored.keys() - mapped, wanted)
    # A mapped leaf of another size may be a new head. A faulty rule must not cost the weights.
    if not plan.problems and (misfits := mapped.intersection(plan.mismatched)):
        unmatched = natural_order({*drafted.unmatched, *misfits})
        patterns = exact_patterns(unmatched, wanted)
        drafted = dataclasses.replace(drafted, unmatched=unmatched, dont_load=patterns)
    for suggestion in (_without_needless_drops(drafted), drafted):
        if _fits(request, suggestion):
            advice = _alternatives(request, draft.wrapper)
            return dataclasses.replace(plan, suggestion=suggestion, _advice=advice)
    if request.rules:
        advice = ["Correct the rules; suggest_rules(loaded, inited) drafts them afresh."]
    elif plan.problems:
        advice = []
    else:
        advice = ["No leaf fits by name or by shape. Check that this is the right checkpoint."]
    return dataclasses.replace(plan, _advice=advice)


def _without_needless_drops(suggestion: Suggestion) -> Suggestion:
    """`dont_load` already excuses the stored leaves that it matches."""
    excused = matching(map(re.compile, suggestion.dont_load), suggestion.dropped)
    rules = [
        rule
        for rule in suggestion.rules
        if not isinstance(rule, Drop)
        or matching([compile_pattern(rule.pattern)], suggestion.dropped) - excused
    ]
    dropped = [name for name in suggestion.dropped if name not in excused]
    return dataclasses.replace(suggestion, rules=rules, dropped=dropped)


def _fits(request: Request, suggestion: Suggestion) -> bool:
    retry = dataclasses.replace(
        request,
        rules=[*request.rules, *suggestion.rules],
        dont_load=[*request.dont_load, *map(re.compile, suggestion.dont_load)],
        can_init=True,
    )
    return plan_leaves(retry)[0].ok


def _alternatives(request: Request, wrapper: Wrapper | None) -> list[str]:
    origin = request.source.origin
    if request.rules or request.dont_load:
        return ["Add them after those that you gave."]
    if wrapper is None or wrapper.model or origin.format == IN_MEMORY:
        return []
    joint = "/" if re.search(r":[^/]", origin.path[2:]) else ":"
    subtree = quoted([origin.path + joint + wrapper.stored[:-1]])
    return [f"Or open the subtree, {subtree}, in place of the Rename."]


def _why_nothing(request: Request) -> str:
    if not request.model:
        return "The model has no arrays. Pass its parameters, such as what init() returns."
    if not request.source:
        return "The checkpoint has no arrays. Check the path, and the subtree after its colon."
    return "Every leaf is excused by dont_load or dropped by a rule. Narrow those patterns."
