"""One contender on one workload, in a process of its own that runs only when it is asked to."""

import multiprocessing
import time
from collections.abc import Iterator
from itertools import cycle, islice
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from .contenders import CONTENDERS
from .workloads import BATCHES, WORKLOADS

COMPARED_STEPS = 20
BURSTS_A_TURN = 3


class CannotRun(Exception):
    """The contender failed; the message says why."""


class Worker:
    """Each `ask()` gives the next result of `_stages`, and returns once the process is idle again."""

    def __init__(self, workload: str, contender: str, burst_seconds: float = 0) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, workload, contender, burst_seconds))
        self._process.start()
        theirs.close()

    def ask(self) -> Any:
        try:
            self._pipe.send(None)
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            answer = CannotRun(f"its process ended with code {self._process.exitcode}")
        if isinstance(answer, CannotRun):
            raise answer
        return answer

    def close(self) -> None:
        self._pipe.close()
        self._process.join()


def _serve(pipe: Connection, workload: str, contender: str, burst_seconds: float) -> None:
    stages = _stages(workload, contender, burst_seconds)
    try:
        while True:
            pipe.recv()
            try:
                answer = next(stages)
                _wait_until_idle()
            except Exception as error:
                answer = CannotRun(f"{type(error).__name__}: {error}")
            pipe.send(answer)
    except (EOFError, OSError, KeyboardInterrupt):  # the runner is done
        return


def _stages(name: str, contender: str, burst_seconds: float) -> Iterator[Any]:
    """The seconds to the first compiled step; the first losses; then, for ever, seconds a step in a few bursts."""
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    weights, (inputs, labels) = workload.weights(rng), workload.data(rng)

    start = time.perf_counter()
    trainer = CONTENDERS[contender](workload, weights)
    step, batches = trainer.step, zip(cycle(map(trainer.convert, inputs)), cycle(map(trainer.convert, labels)))

    def losses(steps: int) -> list[float]:
        values = [step(x, y).item() for x, y in islice(batches, steps)]
        trainer.finish()
        return values

    def burst(steps: int) -> float:
        start = time.perf_counter()
        for x, y in islice(batches, steps):
            step(x, y)
        trainer.finish()
        return (time.perf_counter() - start) / steps

    first = losses(trainer.calls_to_compile)
    yield time.perf_counter() - start
    yield first + losses(COMPARED_STEPS - len(first))

    burst(BATCHES)  # after one pass, `cycle` holds every batch converted
    steps = max(10, round(burst_seconds / burst(BATCHES // 4)))
    while True:
        burst(steps // 2)  # wakes the threads and fills the caches
        yield [burst(steps) for _ in range(BURSTS_A_TURN)]


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their last job, which would slow the next contender."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.002:
            return
    raise RuntimeError("its threads keep spinning while it is idle")
