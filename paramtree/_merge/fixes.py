"""Finds and words the fix for a checkpoint that does not fit a model."""

import dataclasses
import re

from paramtree._core.checkpoint import IN_MEMORY
from paramtree._core.names import natural_order, quoted
from paramtree._core.patterns import compile_pattern, matching
from paramtree._merge.plan import Request, plan_leaves
from paramtree._merge.report import MergePlan
from paramtree._rendering.blocks import Line
from paramtree._rules.alignment import Alignment
from paramtree._rules.rules import Drop, Rename, python_string
from paramtree._suggest.exact_patterns import exact_patterns
from paramtree._suggest.report import Suggestion
from paramtree._suggest.suggest_rules import suggest
from paramtree._suggest.wrappers import Wrapper

_MOST_RULES, _MOST_PATTERNS, _MOST_CAUTIONS = 12, 6, 3


def make_plan(request: Request) -> tuple[MergePlan, Alignment]:
    """Plans a merge, and adds the fix if it does not fit."""
    plan, alignment = plan_leaves(request)
    if plan.missing or plan.unexpected or plan.mismatched:
        return _with_suggestion(plan, alignment, request), alignment
    if plan.ok or plan.problems:
        return plan, alignment
    return dataclasses.replace(plan, _fix=[Line(_why_nothing(request))]), alignment


def _with_suggestion(plan: MergePlan, alignment: Alignment, request: Request) -> MergePlan:
    """Drafts the rules that are missing, and offers them only if the plan then fits."""
    given, wanted = alignment.given, alignment.wanted
    # A rule added at the end cannot touch what a Map has made.
    mapped = {name for name, e in given.items() if e.rule and not isinstance(e.rule, Rename)}
    mapped |= alignment.failed.keys()
    settled = mapped | plan.reasons.keys()
    stored = {name: leaf for name, leaf in alignment.made.items() if name not in settled}
    model = {name: leaf for name, leaf in wanted.items() if name not in settled}
    spare = given.keys() - stored.keys() - mapped
    drafted, draft = suggest(alignment, stored=stored, model=model, spare=spare)
    # A mapped leaf of another size may be a new head. A faulty rule must not cost the weights.
    if not plan.problems and (misfits := mapped.intersection(plan.mismatched)):
        unmatched = natural_order({*drafted.unmatched, *misfits})
        patterns = exact_patterns(unmatched, wanted)
        drafted = dataclasses.replace(drafted, unmatched=unmatched, dont_load=patterns)
    for suggestion in (_without_needless_drops(drafted), drafted):
        if _fits(request, suggestion):
            fix = [*_offer(suggestion), *map(Line, _alternatives(request, draft.wrapper))]
            return dataclasses.replace(plan, suggestion=suggestion, _fix=fix)
    if request.rules:
        advice = ["Correct the rules; suggest_rules(loaded, inited) drafts them afresh."]
    elif plan.problems:
        advice = []
    else:
        advice = ["No leaf fits by name or by shape. Check that this is the right checkpoint."]
    return dataclasses.replace(plan, _fix=[*map(Line, advice)])


def _offer(suggestion: Suggestion) -> list[Line]:
    """Words a suggestion as arguments to paste, followed by what they cost."""
    rules, patterns = suggestion.rules, suggestion.dont_load
    code = []
    if len(rules) > _MOST_RULES:
        code = [f"  rules=[{rules[0]},", *(f"         {rule}," for rule in rules[1:_MOST_RULES])]
        code.append(f"         ...],  # {len(rules)} in all: print(error.plan.suggestion)")
    elif rules:
        code = ("  rules=[" + ",\n         ".join(map(repr, rules)) + "],").split("\n")
    if len(patterns) > _MOST_PATTERNS:
        code.append("  dont_load=error.plan.suggestion.dont_load")
    elif patterns:
        code.append(f"  dont_load=[{', '.join(map(python_string, patterns))}]")
    return [
        Line("These would make it fit; check that they are what you mean:"),
        *(Line(text, "code") for text in code),
        *(Line(note) for note in suggestion._cautions(at_init=False)[-_MOST_CAUTIONS:]),
    ]


def _without_needless_drops(suggestion: Suggestion) -> Suggestion:
    """Removes the `Drop` rules whose leaves `dont_load` already excuses."""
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
    """Says whether the merge would succeed with the suggestion added."""
    retry = dataclasses.replace(
        request,
        rules=[*request.rules, *suggestion.rules],
        dont_load=[*request.dont_load, *map(re.compile, suggestion.dont_load)],
        can_init=True,
    )
    return plan_leaves(retry)[0].ok


def _alternatives(request: Request, wrapper: Wrapper | None) -> list[str]:
    """Words what else the user should know, such as a subtree to open instead."""
    origin = request.source.origin
    if request.rules or request.dont_load:
        return ["Add them after those that you gave."]
    if wrapper is None or wrapper.model or origin.format == IN_MEMORY:
        return []
    joint = "/" if re.search(r":[^/]", origin.path[2:]) else ":"
    subtree = quoted([origin.path + joint + wrapper.stored[:-1]])
    return [f"Or open the subtree, {subtree}, in place of the Rename."]


def _why_nothing(request: Request) -> str:
    """Says why a merge with no mismatch would still load nothing."""
    if not request.model:
        return "The model has no arrays. Pass its parameters, such as what init() returns."
    if not request.source:
        return "The checkpoint has no arrays. Check the path, and the subtree after its colon."
    return "Every leaf is excused by dont_load or dropped by a rule. Narrow those patterns."
