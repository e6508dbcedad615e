"""The measurements. Contenders take turns, so that a machine's slow spell hits them all alike."""

import compileall
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec
from statistics import median

import numpy as np

from .worker import CannotRun, Worker

Times = dict[str, float | CannotRun]  # in seconds, by contender


class LossesDiffer(Exception):
    """The contenders did not do the same work, so their times mean nothing."""


def write_bytecode() -> None:
    """pip did this for the peers, but does not for an editable install."""
    for folder in find_spec("minigrad").submodule_search_locations:
        compileall.compile_dir(folder, quiet=1)


def _in_turns(names: Sequence[str], rounds: int, sample: Callable[[str], list[float]]) -> Times:
    samples, failed = defaultdict(list), {}
    for turn in range(rounds):
        for name in names[:: -1 if turn % 2 else 1]:
            try:
                if name not in failed:
                    samples[name] += sample(name)
            except CannotRun as error:
                failed[name] = error
    return {name: failed.get(name) or median(samples[name]) for name in names}


def step_times(workload: str, contenders: Sequence[str], rounds: int, burst_seconds: float) -> Times:
    """The median time of a warm step."""
    workers, losses, failed = {}, {}, {}
    with ExitStack() as stack:
        for name in contenders:
            workers[name] = stack.enter_context(closing(Worker(workload, name, burst_seconds)))
            try:
                workers[name].ask()
                losses[name] = workers[name].ask()
            except CannotRun as error:
                failed[name] = error
        check_agreement(workload, losses)
        return _in_turns(list(losses), rounds, lambda name: workers[name].ask()) | failed


def check_agreement(workload: str, losses: dict[str, list[float]]) -> None:
    runs = list(losses.values())
    if not all(np.allclose(run, runs[0], rtol=1e-3, atol=0) for run in runs):
        listing = "".join(f"\n{name}: {np.round(run, 4).tolist()}" for name, run in losses.items())
        raise LossesDiffer(f"the losses on {workload} differ:{listing}")


def first_step_times(workload: str, contenders: Sequence[str], rounds: int) -> Times:
    """The median time from before the framework's import to the end of the first compiled step."""

    def sample(name: str) -> list[float]:
        with closing(Worker(workload, name)) as worker:
            return [worker.ask()]

    return _in_turns(contenders, rounds, sample)


def import_times(rounds: int) -> Times:
    """The median time of an import in a new interpreter. That of minigrad includes NumPy's."""

    def sample(module: str) -> list[float]:
        script = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
        return [float(subprocess.check_output([sys.executable, "-c", script]))]

    return _in_turns(["minigrad", "numpy"], 3 * rounds, sample)
