"""The stages of a check, in order."""

import math
from dataclasses import replace

import numpy as np

from ..frameworks.base import BrokenRule
from .findings import broken
from .rehearsal import Rehearsal
from .report import Report
from .search import search
from .sketch import sketch
from .subject import OutOfEvaluations, Subject, join, norm, signed

_REPEATS, _METERED_REPEATS = 40, 1  # a function may differ only now and then


def verdict(subject: Subject, order: int, seed: int) -> Report:
    """The report on the subject's derivatives, up to this order."""
    rng = np.random.default_rng([seed, 0x67726164])  # not the stream that made the inputs, if their seed is the same
    report = _check(subject, rng)
    for level in range(2, order + 1):
        if not report or not subject.outputs.values.size:
            break
        subject = subject.derivative(rng)
        higher = _check(subject, rng)
        skipped = {
            f"{name}, at order {level}": why for name, why in higher.skipped.items() if name not in report.skipped
        }
        higher = replace(higher, skipped=report.skipped | skipped)
        if not higher:
            note = f"in the derivative of order {level}, where the outputs are the gradients of order {level - 1}: "
            return replace(higher, message=note + higher.message)
        report = replace(max(report, higher, key=lambda each: each.resolution), skipped=higher.skipped)
    return report


def _check(subject: Subject, rng: np.random.Generator) -> Report:
    try:
        if reason := why_uncheckable(subject):
            return Report("inconclusive", reason)
        rehearsal = Rehearsal(subject, rng.spawn(1)[0])
        if (report := rehearsal.first_pass()) is not None:
            return report
        if subject.is_metered:
            return _within_budget(subject, rng, rehearsal)
        report = _thoroughly(subject, rng)
        if report.verdict == "fail":
            return _with_strides_named(subject, report, rng)
        if not report and report.resolution == math.inf:
            return report
        return (report if (found := rehearsal.run()) is None else found)._skipping(rehearsal.skipped)
    except BrokenRule as error:
        return _with_strides_named(subject, broken(subject, error), rng)
    except OutOfEvaluations:
        return Report("inconclusive", "max_evaluations ran out before anything was measured")


def _within_budget(subject: Subject, rng: np.random.Generator, rehearsal: Rehearsal) -> Report:
    """The cheapest stages first. The whole search has the last word, if there is enough left for it."""
    report = sketch(subject, rng)
    found = rehearsal.run() if report.verdict != "fail" else None
    try:
        report = _thoroughly(subject, rng)
    except OutOfEvaluations:
        reached = f"a resolution of {report.resolution:.0e}" if report.resolution < 1 else "no useful resolution"
        if report.verdict != "fail":
            report = report._adding(f"max_evaluations cut the search short, at {reached}.")
    return (report if found is None or report.verdict == "fail" else found)._skipping(rehearsal.skipped)


def _thoroughly(subject: Subject, rng: np.random.Generator) -> Report:
    if reason := _erratic_backward(subject):
        return Report("inconclusive", reason)
    report = search(subject, rng)
    if report and not report.resolution and _ignores_inputs(subject):
        return Report("inconclusive", "the function ignores what is varied; have it use its arguments")
    return report


def why_uncheckable(subject: Subject) -> str | None:
    """Why finite differences can say nothing about this function, if so."""
    y = subject.outputs.values
    if not subject.outputs.arrays:
        return "the function returns no floats that have a gradient, so there is none to check"
    if y.size and not np.isfinite(y).any():
        return "every output is NaN or infinite at these inputs"
    rounding = np.minimum(16 * subject.outputs.eps, 2e-6)  # a parallel sum varies a little
    allowed = (4 * subject.noise + rounding) * subject.outputs.largest(y)
    for _ in range(_METERED_REPEATS if subject.is_metered else _REPEATS):
        if (again := join(subject.run())).tobytes() == y.tobytes():
            continue
        if again.shape != y.shape or not np.isclose(again, y, rtol=0, atol=allowed, equal_nan=True).all():
            return (
                "the function is not repeatable: the same inputs gave different results. Seed its generators, and "
                "keep any other state in tensors; or if it is a solver that varies a little, pass `noise=`"
            )
    return None


def _erratic_backward(subject: Subject) -> str | None:
    """Why the backward pass is not repeatable, if so: its scatter would pass for rounding, and excuse any error."""
    u = signed(np.random.default_rng(0), subject.outputs.values.size)
    first, *others = np.nan_to_num([subject.backward(subject.x, u) for _ in range(4)], posinf=0, neginf=0)
    for name, part in zip(subject.inputs.names, subject.inputs.parts):
        share = np.sqrt(subject.inputs.eps[part].clip(2.0**-23)) + 8 * subject.noise  # a parallel sum varies a little
        if any(norm(other[part] - first[part]) > norm(first[part] * share) for other in others):
            return f"the backward pass is not repeatable: the same inputs gave different gradients for {name}"
    return None


def _ignores_inputs(subject: Subject) -> bool:
    """Whether a zero gradient is right only because the function never looks, as when it uses a global instead."""
    center = subject.forward(subject.x)
    has_path = any(each is not None for each in subject.gradients(subject.x, np.ones_like(center)))
    if not (subject.x.size and center.size) or (has_path and "immutable" not in subject.framework.features):
        return False
    return all(np.array_equal(subject.forward(np.full_like(subject.x, x)), center) for x in (math.nan, 0.0, 1e4, -1e4))


def _with_strides_named(subject: Subject, report: Report, rng: np.random.Generator) -> Report:
    """Say so if a failure goes away for contiguous inputs."""
    if subject.is_metered or not (strided := [slot.name for slot in subject.slots if slot.strides]):
        return report
    contiguous = replace(subject, slots=[slot._replace(strides=None) for slot in subject.slots])
    try:
        is_right = bool(Rehearsal(contiguous, rng).first_pass() is None and search(contiguous, rng, explain=False))
    except Exception:
        return report
    sentence = f"It is right for contiguous inputs, and wrong for a strided input: {', '.join(strided)}."
    return replace(report, message=report.message.split("\n")[0])._adding(sentence) if is_right else report
