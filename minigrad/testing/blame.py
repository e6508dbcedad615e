"""Finding the op behind a wrong gradient, by checking each at the inputs that it really had."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from .frameworks.base import BrokenRule, Use
from .numerics.report import Report
from .numerics.subject import OutOfEvaluations, Subject
from .numerics.tangents import FORWARD_MODE

_USES_PER_LINE = {False: 4, True: 64}  # of a built-in op, and of a custom one: a loop repeats the same ops


def blame(subject: Subject, report: Report, check: Callable[[Use], Report]) -> Report:
    """The report of a failure, with the faulty op added. The user's own ops are the first suspects."""
    uses, cuts = _uses(subject)
    seen: Counter[object] = Counter()
    for use in sorted(uses, key=lambda use: not use.is_custom):
        seen[kind := (use.name, use.line)] += 1
        if seen[kind] <= _USES_PER_LINE[use.is_custom] and (own := check(use)).verdict == "fail":
            alone = ". Checked alone, at the inputs that it had:\n  " + own.message.replace("\n", "\n  ")
            is_news = len(uses) > 1 or (own.analytic, own.numeric) != (report.analytic, report.numeric)
            return naming(report, use, alone if is_news else "")
    if cuts and not subject.is_metered:
        return report._adding(
            f"Each op is right by itself, but no gradient passes {', '.join(list(dict.fromkeys(cuts))[:3])}."
        )
    return report


def blame_sole_op(subject: Subject, report: Report) -> Report:
    """Against a surrogate, an op that fails alone may be meant to; so only a function of one op has a faulty one."""
    uses, _ = _uses(subject)
    return naming(report, uses[0]) if len(uses) == 1 and uses[0].is_custom else report


def naming(report: Report, use: Use, evidence: str = "") -> Report:
    rule = use.rule.replace(".backward", ".jvp") if FORWARD_MODE in report.message else use.rule
    return replace(report, op=use.name)._adding(f"The fault is in {rule}, called at {use.line}{evidence}")


def _uses(subject: Subject) -> tuple[list[Use], list[str]]:
    def run() -> None:
        with suppress(BrokenRule, OutOfEvaluations):  # the ops so far are still suspects
            subject.backward(subject.x, subject.cotangent(np.ones_like(subject.outputs.values)))

    uses, cuts = subject.framework.uses(run)
    return [use for use in uses if use.needed], cuts
