"""Finds and words the fix for a checkpoint that does not fit a model."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from paramtree._core.leaves.checkpoint import IN_MEMORY
from paramtree._core.names.names import quoted
from paramtree._core.names.patterns import as_regexes, matching
from paramtree._merge.plan import Request, plan_leaves
from paramtree._merge.report import MergePlan
from paramtree._rendering.blocks import Line
from paramtree._rules.alignment import Alignment
from paramtree._rules.basic.rules import Drop, Rename, Resize, Rule, python_string
from paramtree._rules.basic.shorthands import maps_of

if TYPE_CHECKING:
    from paramtree._suggest.report import Suggestion
    from paramtree._suggest.wrappers import Wrapper

_MOST_RULES, _MOST_LINES, _MOST_DOUBTS = 40, 20, 3
_MOST_LEAVES_TRIED = 20_000
_LONGEST_PATTERNS = 400
_CATCH = "catch this error as `error`"
_CHECK = "check that they are what you mean:"


def make_plan(request: Request) -> tuple[MergePlan, Alignment]:
    """Plans a merge, and adds the fix if it does not fit."""
    plan, alignment = plan_leaves(request)
    if plan.missing or plan.unexpected or plan.mismatched:
        return _with_suggestion(plan, alignment, request), alignment
    if plan.ok or plan.problems:
        return plan, alignment
    return dataclasses.replace(plan, _fix=[Line(_why_nothing(request))]), alignment


def _with_suggestion(plan: MergePlan, alignment: Alignment, request: Request) -> MergePlan:
    """Drafts the rules that are missing, and offers them if the plan then fits."""
    from paramtree._suggest.draft import draft_part
    from paramtree._suggest.report import summarize

    given, wanted = alignment.given, alignment.wanted
    # A rule added at the end cannot touch what a Map has made.
    mapped = {n for n, e in given.items() if maps_of(e.rule) or isinstance(e.rule, Resize)}
    mapped |= alignment.failed.keys()
    settled = mapped | plan.reasons.keys()
    read = {old for name in given.keys() & mapped for old in given[name].stored}
    draft = draft_part(
        alignment,
        stored={name: leaf for name, leaf in alignment.made.items() if name not in settled},
        model={name: leaf for name, leaf in wanted.items() if name not in settled},
        spare=(given.keys() & settled - mapped) | (read - given.keys()),
        metadata=request.source.origin.metadata,
    )
    # A mapped leaf of another size may be a new head. A faulty rule must not cost the weights.
    drafted = summarize(draft, () if plan.problems else mapped & {*plan.mismatched})
    leaner = _without_needless_drops(drafted)
    # The draft's rules catch only what they are meant for. A trial of a huge one adds only time.
    risky = mapped or plan.dropped or draft.prepared.refusals or (request.rules and plan.problems)
    trusted = not risky and bool(draft.recipes) and len(given) > _MOST_LEAVES_TRIED
    options = [leaner]
    if leaner.rules != drafted.rules:
        options = [drafted] if trusted else [leaner, drafted]
    for suggestion in options:
        if trusted or _fits(request, suggestion):
            others = _alternatives(request, suggestion, draft.wrapper)
            fix = [*_offer(suggestion, request), *map(Line, others)]
            # If a scheme is refused, that cause says what to do. Dropping its leaves is no fix.
            fix = [] if draft.prepared.refusals else fix
            return dataclasses.replace(plan, suggestion=suggestion, _fix=fix)
    if request.rules:
        advice = ["Correct the rules. Without any, this error drafts them afresh."]
    elif plan.problems:
        advice = []
    elif draft.recipes:
        advice = [*drafted.causes, "No rules that make it fit could be drafted."]
    else:
        advice = ["No leaf fits by name or by shape. Check that this is the right checkpoint."]
    return dataclasses.replace(plan, _fix=[*map(Line, advice)])


def _offer(suggestion: Suggestion, request: Request) -> list[Line]:
    """Words a suggestion as arguments to paste. What loses weights comes after its cost."""
    notes = [*suggestion._drop_notes(), *_first_doubts(suggestion)]
    excuses, loss = _excuses_argument(suggestion.dont_load, request), suggestion._loss
    rules = _rules_argument(suggestion.rules, _MOST_LINES - 3 - len(notes) - len(excuses))
    if loss is None:
        offer = [Line(f"These would make it fit; {_CHECK}"), *rules, *excuses]
    elif rules and not loss.by_resizing and set(loss.discarded).isdisjoint(suggestion.dropped):
        offer = [Line(f"These keep the weights that have a place; {_CHECK}"), *rules]
        offer += [Line(f"{loss.summary} Only if you mean that, add:"), *excuses]
    else:
        offer = [Line(f"{loss.summary} Only if you mean that, pass:"), *rules, *excuses]
    return [*offer, *notes]


def _first_doubts(suggestion: Suggestion) -> list[Line]:
    doubts = suggestion._doubt_notes()
    if len(doubts) > _MOST_DOUBTS:
        rest = doubts[_MOST_DOUBTS - 1 :]
        more = f"{len(suggestion.doubts):,} leaves are unsure in all: print(error.plan.suggestion)"
        doubts[_MOST_DOUBTS - 1 :] = [Line(more, "", "\n".join(x.full or x.text for x in rest))]
    return doubts


def _rules_argument(rules: Sequence[Rule], lines: int) -> list[Line]:
    """Writes `rules=` in at most so many lines, which are valid Python as they stand."""
    if not rules:
        return []
    texts, indent = [f"pt.{rule}" for rule in rules], ",\n         "
    whole = f"  rules=[{indent.join(texts)}],"
    if len(rules) > _MOST_RULES:
        short = f"  rules=error.plan.suggestion.rules,  # For all {len(rules):,}, {_CATCH}"
        return [Line(short, "code", whole)]
    # A screen may need several rules on a line. A page, which shows `full`, has one on each.
    step = math.ceil(len(rules) / lines)
    rows = [texts[at : at + step] for at in range(0, len(texts), step)]
    shown = f"  rules=[{indent.join(map(', '.join, rows))}],".split("\n")
    return [Line(text, "code", text.replace("), pt.", f"){indent}pt.")) for text in shown]


def _excuses_argument(patterns: Sequence[str], request: Request) -> list[Line]:
    """Writes `dont_load=`, or for a file, which has no init values, the `only=` without them."""
    if not patterns:
        return []
    if request.to_file:
        kept = as_regexes(request.only or ".*", request.model, request.source, request.model)
        without = f"(?!({'|'.join(patterns)})$)"
        only = [without + _grouped(pattern.pattern) for pattern in kept]
        return [Line(f"  only=[{', '.join(map(python_string, only))}]  # Leaves them out.", "code")]
    whole = f"  dont_load=[{', '.join(map(python_string, patterns))}]"
    if len(whole) > _LONGEST_PATTERNS:
        return [
            Line(
                f"  dont_load=error.plan.suggestion.dont_load  # To get it, {_CATCH}", "code", whole
            )
        ]
    return [Line(whole, "code")]


def _grouped(pattern: str) -> str:
    """Writes a regex so that it can follow another: its choices and its flags stay its own."""
    flags = re.match(r"\(\?([aimsx]+)\)", pattern)
    if flags:
        return f"(?{flags[1]}:{pattern[flags.end() :]})"
    return f"({pattern})" if "|" in pattern else pattern


def _without_needless_drops(suggestion: Suggestion) -> Suggestion:
    """Removes the `Drop` rules whose leaves `dont_load` already excuses."""
    excused = matching(map(re.compile, suggestion.dont_load), suggestion.dropped)

    def is_needless(rule: Rule) -> bool:
        if not (excused and isinstance(rule, Drop)):
            return False
        return (
            set()
            < matching(as_regexes(rule.pattern, suggestion.dropped), suggestion.dropped)
            <= excused
        )

    rules = [rule for rule in suggestion.rules if not is_needless(rule)]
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


def _alternatives(request: Request, suggestion: Suggestion, wrapper: Wrapper | None) -> list[str]:
    """Words what else the user should know, such as a subtree to open instead."""
    origin = request.source.origin
    if request.rules or request.dont_load:
        return ["Add them after those that you gave."]
    if wrapper is None or wrapper.model or origin.format == IN_MEMORY or origin.combined:
        return []
    if [type(rule) for rule in suggestion.rules if not isinstance(rule, Drop)] != [Rename]:
        return []
    subtree = quoted([origin.inside(wrapper.stored[:-1]).path])
    return [f"Or open the subtree, {subtree}, in place of the Rename."]


def _why_nothing(request: Request) -> str:
    """Says why a merge with no mismatch would still load nothing."""
    if not request.model:
        return "The model has no arrays. Pass its parameters, such as what init() returns."
    if not request.source:
        return "The checkpoint has no arrays. Check the path, and the subtree after its colon."
    return "Every leaf is excused by dont_load or dropped by a rule. Narrow those patterns."
