"""The time of a training step, against the peers and against the machine's limit."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from itertools import cycle, islice
from typing import Any

import numpy as np

from .contenders import CONTENDERS, GPU_CONTENDERS, PEERS
from .report import VERDICT, Report, fastest, milliseconds, ratio, table
from .runner import Figures, bursts, race
from .workloads import BATCHES, WORKLOADS, Workload

COMPARED_STEPS = 20
PEAK_SIDE = 2048


class Training:
    """A workload's first weights and its batches, and after `begin` a contender that trains on them."""

    def __init__(self, workload: Workload) -> None:
        rng = np.random.default_rng(0)
        self._workload, self._weights, self._data = workload, workload.weights(rng), workload.data(rng)

    def begin(self, contender: str, device: str = "cpu") -> list[float]:
        """Import the framework and run up to the first compiled step. Gives the losses."""
        make = CONTENDERS[contender] if device == "cpu" else partial(GPU_CONTENDERS[contender], device=device)
        self.trainer = make(self._workload, self._weights)
        self.batches = zip(*[cycle(map(self.trainer.convert, part)) for part in self._data])
        return self.losses(1)

    def convert_batches(self) -> None:
        """After one pass, `cycle` holds them all."""
        for _ in range(BATCHES):
            next(self.batches)

    def step(self) -> None:
        self.trainer.step(*next(self.batches))

    def losses(self, steps: int) -> list[float]:
        values = [self.trainer.step(x, y).item() for x, y in islice(self.batches, steps)]
        self.trainer.finish()
        return values


def stages(workload: Workload, contender: str, burst: float, device: str = "cpu") -> Iterator[Any]:
    training = Training(workload)
    losses = training.begin(contender, device)
    yield losses + training.losses(COMPARED_STEPS - len(losses))
    training.convert_batches()
    yield from bursts(training.step, burst, training.trainer.finish)


def _products(library: str, burst: float) -> Iterator[Any]:
    lib = import_module(library)
    a, b, out = map(lib.asarray, np.random.default_rng(0).random((3, PEAK_SIDE, PEAK_SIDE), np.float32))
    yield np.asarray(lib.matmul(a, b, out=out)[0])
    yield from bursts(lambda: lib.matmul(a, b, out=out), burst)


def section(report: Report, options: Namespace) -> Iterator[str]:
    if not options.workloads:
        return
    times = {}
    for name in options.workloads:
        contenders = {each: partial(stages, WORKLOADS[name], each, options.burst) for each in options.contenders}
        times[name] = report.note_failures(name, race(name, contenders, options.rounds))
    yield from comparisons(report, times)
    yield from _limits(report, times, options)


def comparisons(report: Report, times: dict[str, Figures]) -> Iterator[str]:
    rows = [[f"`{name}`", *[milliseconds(own.get(each)) for each in CONTENDERS]] for name, own in times.items()]
    yield table([["Step (ms)", *CONTENDERS], *rows])

    rows = [["Workload", "Fastest peer", "mg.jit over it", *VERDICT, "Eager over torch", *VERDICT]]
    for name, own in times.items():
        workload, best = WORKLOADS[name], fastest(own, PEERS)
        absent = [peer for peer in PEERS if not isinstance(own.get(peer), float)]
        jitted, eager = ratio(own.get(best), own.get("mg.jit")), ratio(own.get("torch"), own.get("mg.eager"))
        verdicts = report.judge(jitted, workload.jit_target, absent=absent) + report.judge(eager, workload.eager_target)
        rows.append([f"`{name}`", best or "-", *verdicts])
        report.plot("A training step: mg.jit over the fastest peer", name, jitted, workload.jit_target)
    yield table(rows)


def _limits(report: Report, times: dict[str, Figures], options: Namespace) -> Iterator[str]:
    libraries = ["numpy", "torch"] if "torch" in options.contenders else ["numpy"]
    contenders = {library: partial(_products, library, options.burst) for library in libraries}
    products = report.note_failures("a large product", race("a large product", contenders, options.rounds))
    if best := fastest(products, libraries):
        peak = 2 * PEAK_SIDE**3 / products[best]
        yield (
            f"The limit is the time of a step's matrix products at {peak / 1e9:.0f} GFLOP/s, "
            f"which {best} reaches on two float32 matrices of side {PEAK_SIDE}."
        )
        rows = [["Workload", "MFLOP", "Limit (ms)", "Share that mg.jit reaches", "The fastest peer", "Goal"]]
        for name, own in times.items():
            workload = WORKLOADS[name]
            limit = workload.flops() / peak
            shares = [ratio(limit, own.get(each)) for each in ("mg.jit", fastest(own, PEERS))]
            cells = [f"{share:.0%}" if share else "-" for share in (*shares, workload.goal)]
            rows.append([f"`{name}`", f"{workload.flops() / 1e6:.1f}", milliseconds(limit), *cells])
        yield table(rows)
