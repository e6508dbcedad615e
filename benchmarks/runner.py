"""How things are timed. Contenders take turns, so that a machine's slow spell hits them all alike."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from .worker import CannotRun, Stages, Worker

Figures = dict[str, float | CannotRun]  # seconds or bytes, by contender

BURSTS_A_TURN = 3


class ResultsDiffer(Exception):
    """The contenders did not do the same work, so their times mean nothing."""


class Noted(NamedTuple):
    """A contender's answer, with a remark on how it ran."""

    answer: Any
    note: str


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def bursts(
    call: Callable[[], object], length: float, finish: Callable[[], object] = lambda: None
) -> Iterator[list[float]]:
    """For ever, the seconds a call in a few warm bursts, each of about `length` seconds and ending with `finish`."""

    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        finish()
        return (time.perf_counter() - start) / calls

    calls = 1
    while (each := burst(calls)) * calls < length / 2:
        calls *= 2
    calls = max(1, round(length / each))
    while True:
        burst(max(1, calls // 2))  # wakes the threads and fills the caches
        yield [burst(calls) for _ in range(BURSTS_A_TURN)]


def in_turns(names: Iterable[str], rounds: int, sample: Callable[[str], list[float] | CannotRun]) -> Figures:
    """The median of each contender's samples."""
    names, samples, failed = list(names), defaultdict(list), {}
    for turn in range(rounds):
        for name in [name for name in names[:: -1 if turn % 2 else 1] if name not in failed]:
            if isinstance(answer := sample(name), CannotRun):
                failed[name] = answer
            else:
                samples[name] += answer
    return {name: failed.get(name) or median(samples[name]) for name in names}


def check_agreement(work: str, results: dict[str, Any], of_each: float = 1e-3, of_largest: float = 1e-5) -> None:
    """A number may be off by a share of itself, and by a share of the largest."""
    first = np.asarray(next(iter(results.values()), 0))
    floor = of_largest * np.max(abs(first), where=np.isfinite(first), initial=0)
    for result in results.values():
        if np.shape(result) != first.shape or not np.allclose(result, first, rtol=of_each, atol=floor):
            listing = "".join(f"\n{name}: {np.round(result, 4)}" for name, result in results.items())
            raise ResultsDiffer(f"the results on {work} differ:{listing}")


def race(
    work: str,
    contenders: dict[str, Stages],
    rounds: int,
    check: Callable[[str, dict[str, Any]], None] = check_agreement,
    notes: dict[str, str] | None = None,
) -> Figures:
    """The median seconds a call. Each contender first yields its results, which must agree, and then `bursts`.

    Given `notes`, it leaves there the last note of each contender whose answers are `Noted`.
    """
    notes = {} if notes is None else notes

    def ask(name: str) -> Any:
        if isinstance(answer := workers[name].ask(), Noted):
            answer, notes[name] = answer
        return answer

    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(stages))) for name, stages in contenders.items()}
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # nothing is timed yet, so they may compile side by side
            results = dict(zip(workers, pool.map(ask, workers)))
        failed = {name: result for name, result in results.items() if isinstance(result, CannotRun)}
        ready = {name: result for name, result in results.items() if name not in failed}
        check(work, ready)
        return in_turns(ready, rounds, ask) | failed
