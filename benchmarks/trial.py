"""How a contender runs one of `programs`: for its results, in bursts, and from cold."""

import os
import re
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, cycle
from typing import Any

import numpy as np

from .frameworks import FRAMEWORKS, Framework
from .programs import PROGRAMS, Program
from .report import Report
from .runner import Figures, Noted, bursts, check_agreement, in_turns, race, seconds
from .worker import Stages, first_answer

BATCHES = 8
COMPARED_STEPS = 12  # more than the batches, so that the losses show what has been learned
TOLERANCE = 2e-4  # as a share of the largest result
PASSES = {"ragged": 200}  # batches that differ in cost are timed in whole passes


class Trial:
    """A program in one framework, and the batches that it takes in turn."""

    def __init__(self, framework: Framework, program: Program, batches: int = BATCHES) -> None:
        self._framework, (self._step, draw), rng = framework, program, np.random.default_rng(1)
        self._batches = cycle([list(map(framework.array, draw(rng))) for _ in range(batches)])

    def step(self) -> None:
        self._latest = self._step(*next(self._batches))

    def read(self) -> np.ndarray:
        """The latest result. It waits for a framework that runs ahead."""
        return np.array(self._framework.numpy(self._latest))

    def results(self, steps: int) -> np.ndarray:
        results = []
        for _ in range(steps):
            self.step()
            results.append(self.read())
        return np.array(results)

    def stages(self, burst: float, whole_pass: int | None = None) -> Iterator[Noted]:
        """What `race` asks for. The times are those of one step."""
        call = (lambda: [self.step() for _ in range(whole_pass)]) if whole_pass else self.step
        times = ([time / (whole_pass or 1) for time in turn] for turn in bursts(call, burst, self.read))
        for answer in chain([self.results(whole_pass or COMPARED_STEPS)], times):
            yield Noted(answer, unusual(self._framework.explain()))


def unusual(explanation: str) -> str:
    """What `explain()` says beyond the usual, which is a whole call in native code."""
    patterns = (
        r"runs (?:eagerly|as a deferred call).*",
        r"(?<=, with )(?!its Python).* in NumPy",
        r"in NumPy, at once.*",
        r"\d+ ops in NumPy",
        r"compiled (?:[3-9]|\d\d+) times",
    )
    return "; ".join(dict.fromkeys(f"{part:.120}" for part in re.findall("|".join(patterns), explanation)))


def prepare_process() -> None:
    os.environ["MINIGRAD_CACHE_DIR"] = ""
    warnings.filterwarnings("ignore", ".*runs eagerly")  # the note says so
    np.empty(31 << 20, np.uint8)  # glibc now keeps freed memory; minigrad does this on import, so the peers get it too


def _trial(name: str, framework: Framework, **sizes: int) -> Trial:
    return Trial(framework, PROGRAMS[name](framework, **sizes), PASSES.get(name, BATCHES))


def _warm(name: str, contender: str, burst: float) -> Iterator[Noted]:
    prepare_process()
    yield from _trial(name, FRAMEWORKS[contender]()).stages(burst, PASSES.get(name))


def _cold(name: str, contender: str, calls: int, **sizes: int) -> Iterator[list[float]]:
    prepare_process()
    other = FRAMEWORKS[contender]()  # loads the compiler, which the section on starting up times
    other.chain(lambda x: (x + 1, x * 2), other.array(np.ones(2, np.float32)))()
    trial = _trial(name, FRAMEWORKS[contender](), **sizes)
    yield [seconds(lambda: trial.results(calls))]


def race_trials(report: Report, work: str, contenders: dict[str, Stages], rounds: int) -> tuple[Figures, str]:
    """The seconds of a step, and the note on `mg.jit`."""
    notes, check = {}, partial(check_agreement, of_each=0, of_largest=TOLERANCE)
    times = report.note_failures(work, race(work, contenders, rounds, check, notes))
    return times, notes.get("mg.jit", "")


def warm_steps(report: Report, options: Namespace, name: str, contenders: Iterable[str]) -> tuple[Figures, str]:
    """`race_trials` on a program, among those of `contenders` that were chosen."""
    chosen = {each: partial(_warm, name, each, options.burst) for each in contenders if each in options.contenders}
    return race_trials(report, name, chosen, options.rounds)


def first_calls(
    report: Report, options: Namespace, name: str, contenders: Iterable[str], calls: int, **sizes: Any
) -> Figures:
    """The seconds of the first calls, in a new process that has the machine to itself and no cache on disk."""
    chosen, rounds = [each for each in contenders if each in options.contenders], max(1, options.rounds // 2)
    times = in_turns(chosen, rounds, lambda each: first_answer(partial(_cold, name, each, calls, **sizes)))
    return report.note_failures(f"the first calls of {name}", times)
