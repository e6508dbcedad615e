"""The time of the import, and the time to the first compiled step."""

import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory

from .breadth import TARGETS
from .report import VERDICT, Report, mean, milliseconds, ratio, table, times_as_fast
from .runner import in_turns, seconds
from .steps import Training
from .trial import first_calls
from .worker import first_answer
from .workloads import WORKLOADS

IMPORT_TARGET = 1.5
COMPILERS = "mg.jit", "jax.jit"


def _import_time(module: str) -> list[float]:
    """In a new interpreter. That of minigrad includes NumPy's."""
    script = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return [float(subprocess.check_output([sys.executable, "-c", script]))]


def _first_step(name: str, contender: str) -> Iterator[list[float]]:
    training = Training(WORKLOADS[name])
    with TemporaryDirectory() as empty:
        os.environ["MINIGRAD_CACHE_DIR"] = empty
        yield [seconds(lambda: training.begin(contender))]


def section(report: Report, options: Namespace) -> Iterator[str]:
    times = in_turns(["minigrad", "numpy"], 3 * options.rounds, _import_time)
    verdict = report.judge(ratio(*times.values()), IMPORT_TARGET, at_most=True)
    yield table([["(ms)", *times, "Ratio", *VERDICT], ["`import`", *map(milliseconds, times.values()), *verdict]])

    rows = [["First step, with import and compilation, nothing cached (ms)", *COMPILERS, "Speed-up", *VERDICT]]
    chosen, rounds = [each for each in COMPILERS if each in options.contenders], max(1, options.rounds // 2)
    for name in options.workloads:
        times = in_turns(chosen, rounds, lambda each, name=name: first_answer(partial(_first_step, name, each)))
        ours, theirs = map(report.note_failures(name, times).get, COMPILERS)
        rows.append([f"`{name}`", milliseconds(ours), milliseconds(theirs), *report.judge(ratio(theirs, ours), 1)])
    yield table(rows)

    rows, speed_ups = [["First step, compiler loaded, nothing cached (ms)", *COMPILERS, "Speed-up"]], []
    for name in [name for name in options.programs if name in TARGETS]:
        ours, theirs = map(first_calls(report, options, name, COMPILERS, 1).get, COMPILERS)
        speed_ups.append(ratio(theirs, ours))
        rows.append([f"`{name}`", milliseconds(ours), milliseconds(theirs), times_as_fast(speed_ups[-1])])
    if speed_ups:
        yield table(rows)
        yield table([["", "Speed-up", *VERDICT], ["Geometric mean", *report.judge(mean(speed_ups), 1)]])
