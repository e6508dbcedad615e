"""Loops with `mg.scan`: a step and the first calls against `lax.scan`, and a forward pass against plain C."""

import shutil
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from . import plain_c
from .programs import size_of
from .report import VERDICT, Report, mean, milliseconds, ratio, table
from .trial import first_calls, race_trials, warm_steps

CONTENDERS = "mg.jit", "jax.jit"
TARGETS = {"ode": 6, "hmm": 3, "kalman": 10, "neurons": 2, "scalar": 3, "decode": 1.5}
FURTHER_TARGETS = {"springs": 3, "garch": 2}  # which count in no mean
FIRST_CALLS = 3
LENGTHENED, TIMES_THE_STEPS, MOST_GROWTH = ("hmm", "kalman"), 100, 2
SHARE_OF_C = 0.5


def section(report: Report, options: Namespace) -> Iterator[str]:
    if targets := {name: target for name, target in (TARGETS | FURTHER_TARGETS).items() if name in options.programs}:
        yield _steps(report, options, targets)
        yield from _starts(report, options, list(targets))
    if "mg.jit" in options.contenders and (names := [name for name in plain_c.LOOPS if name in targets]):
        yield _against_c(report, options, names) if shutil.which("cc") else "Plain C is skipped: there is no `cc`."


def _steps(report: Report, options: Namespace, targets: dict[str, float]) -> str:
    rows = [["Step (ms)", *CONTENDERS, "Speed-up", *VERDICT, "Note"]]
    for name, target in targets.items():
        times, note = warm_steps(report, options, name, CONTENDERS)
        ours, theirs = map(times.get, CONTENDERS)
        verdict = report.judge(ratio(theirs, ours), target)
        rows.append([f"`{name}`", milliseconds(ours), milliseconds(theirs), *verdict, note])
        report.plot("A loop: mg.jit over jax.jit", name, ratio(theirs, ours), target)
    return table(rows)


def _starts(report: Report, options: Namespace, names: list[str]) -> Iterator[str]:
    times = {name: first_calls(report, options, name, CONTENDERS, FIRST_CALLS) for name in names}
    rows, shares = [["The first three calls, nothing cached (ms)", *CONTENDERS, "Over JAX's time", *VERDICT]], {}
    for name, own in times.items():
        ours, theirs = map(own.get, CONTENDERS)
        shares[name] = share = ratio(ours, theirs)
        rows.append([f"`{name}`", milliseconds(ours), milliseconds(theirs), f"{share:.2f}x" if share else "-", "", ""])
    verdict = report.judge(mean(map(shares.get, TARGETS)), 1, at_most=True)
    yield table(
        [*rows, [f"Geometric mean, without {' and '.join(map('`{}`'.format, FURTHER_TARGETS))}", "", "", *verdict]]
    )

    rows = []
    for name in [name for name in LENGTHENED if name in names]:
        steps = TIMES_THE_STEPS * size_of(name, "steps")
        short = times[name].get("mg.jit")
        long = first_calls(report, options, name, ["mg.jit"], FIRST_CALLS, steps=steps).get("mg.jit")
        verdict = report.judge(ratio(long, short), MOST_GROWTH, at_most=True)
        rows.append([f"`{name}`", milliseconds(short), milliseconds(long), *verdict])
    if rows:
        yield table(
            [["The same, of mg.jit (ms)", "As above", f"{TIMES_THE_STEPS} times the steps", "Growth", *VERDICT], *rows]
        )


def _against_c(report: Report, options: Namespace, names: list[str]) -> str:
    rows = [["Forward pass (ms)", *plain_c.FORWARD, "Share of C's speed", "Goal", "Note"]]
    for name in names:
        contenders = {each: partial(plain_c.stages, name, each, options.burst) for each in plain_c.FORWARD}
        times, note = race_trials(report, f"the forward pass of {name}", contenders, options.rounds)
        share = ratio(times["C"], times["mg.jit"])
        cells = [milliseconds(times[each]) for each in contenders]
        rows.append([f"`{name}`", *cells, f"{share:.0%}" if share else "-", f"{SHARE_OF_C:.0%}", note])
    return table(rows)
