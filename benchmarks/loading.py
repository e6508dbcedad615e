"""An epoch of slow samples, with and without the loader's worker processes."""

import multiprocessing
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from importlib import import_module

import numpy as np

from .report import VERDICT, Report, milliseconds, ratio, table
from .runner import race, seconds

WORKERS, BATCH_SIZE = 2, 16
TARGET = 0.6  # of the time without workers: half, and their start
LOADERS = {"mg.eager": "minigrad.data", "torch": "torch.utils.data"}


class Slow:
    """Pictures that each take some work in Python, as decoding and augmenting do."""

    def __init__(self, length: int, side: int, work: int) -> None:
        self.length, self.side, self.work = length, side, work

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        label = sum(index * number % 7 for number in range(self.work))
        return np.full((3, self.side, self.side), index, np.float32), label


DATASETS = {"3x32x32": Slow(512, 32, 50_000), "3x224x224": Slow(256, 224, 100_000)}


def _epochs(module: str, dataset: Slow, workers: int) -> Iterator[list[float]]:
    # This process was spawned, which its children would inherit. A script gets the platform's own way.
    multiprocessing.set_start_method(None, force=True)
    loader = import_module(module).DataLoader(dataset, BATCH_SIZE, num_workers=workers)

    def epoch() -> list[float]:
        return [float(x[-1, 0, 0, 0]) + int(y.sum()) for x, y in loader]

    yield epoch()
    while True:
        yield [seconds(epoch)]


def section(report: Report, options: Namespace) -> Iterator[str]:
    columns = {
        f"{name}, {workers} workers": (module, workers)
        for name, module in LOADERS.items()
        for workers in (0, WORKERS)
        if name in options.contenders
    }
    rows = [["An epoch of slow samples, with the start of the workers (ms)", *columns, "Ratio", *VERDICT]]
    for name, dataset in DATASETS.items():
        stages = {column: partial(_epochs, module, dataset, workers) for column, (module, workers) in columns.items()}
        times = race(name, stages, options.rounds)
        for column, time in times.items():
            report.note_failures(f"{name} with {columns[column][1]} workers", {column.partition(",")[0]: time})
        share = ratio(times.get(f"mg.eager, {WORKERS} workers"), times.get("mg.eager, 0 workers"))
        rows.append([name, *map(milliseconds, times.values()), *report.judge(share, TARGET, at_most=True)])
    yield table(rows)
