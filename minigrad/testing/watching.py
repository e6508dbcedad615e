"""`watch_gradients`: checking the custom ops of a program as it is."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import numpy as np

from .blame import naming
from .checker import check_use
from .frameworks.base import Framework, Use
from .frameworks.native import Minigrad
from .frameworks.pytorch import Torch
from .numerics.report import Report

_KINDS_PER_LINE = 8  # of shapes and settings; a run may see thousands


@contextmanager
def watch_gradients() -> Iterator[Report]:
    """Check each custom op and each `torch.autograd.Function` that a block calls, at inputs that it really had.

    The report is filled in when the block ends. It never raises, so assert it.

    >>> class Double(mg.Op):
    ...     def forward(self, x):
    ...         return 2 * x
    ...
    ...     def backward(self, grad, out, x):
    ...         return grad
    >>> with mg.testing.watch_gradients() as report:
    ...     Double()(mg.ones(3, requires_grad=True)).sum().backward()
    >>> report.verdict, report.op
    ('fail', 'Double')
    """

    def watch(framework: Framework) -> None:
        stack.enter_context(framework.watching(partial(samples.add, framework)))

    report, samples = Report("inconclusive", "the block has not ended yet"), _Samples()
    try:
        with ExitStack() as stack, _when_imported("torch", lambda: watch(Torch())):
            watch(Minigrad())
            yield report
    finally:  # a run that has blown up is the one to look at
        if not isinstance(sys.exception(), KeyboardInterrupt):
            vars(report).update(vars(samples.report()))


@contextmanager
def _when_imported(package: str, action: Callable[[], object]) -> Iterator[None]:
    """Call `action` now if the package is loaded, or else as soon as the block has imported it."""

    class Finder:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            if name != package or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
                return None
            load = spec.loader.exec_module
            vars(spec.loader)["exec_module"] = lambda module: (load(module), action())
            return spec

    if package in sys.modules:
        action()
    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Samples:
    """For each op, line and kind of input: the first call, the last, and that with the largest values."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, str], dict[object, dict[str, tuple[float, Use]]]] = {}
        self._calls: Counter[str] = Counter()

    def add(self, framework: Framework, use: Use) -> None:
        self._calls[use.name] += 1
        if not use.needed:
            return
        kinds = self._kept.setdefault((use.name, use.line), {})
        kind = use.settings, *[_kind(x, use) for x in use.inputs]
        kept = kinds.setdefault(kind if kind in kinds or len(kinds) < _KINDS_PER_LINE else None, {})
        size = float(np.max([np.max(abs(framework.to_numpy(x)), initial=0) for x in use.needed]))
        kept.setdefault("first", (size, use))
        if np.isfinite(size):
            kept["last"] = size, use
            kept["largest"] = max(kept.get("largest", kept["last"]), kept["last"], key=lambda pair: pair[0])

    def report(self) -> Report:
        reports: dict[str, list[Report]] = {}
        skipped: dict[str, str] = {}
        for (name, _), kinds in self._kept.items():
            found = reports.setdefault(name, [])
            for use in {id(use): use for kept in kinds.values() for _, use in kept.values()}.values():
                if not any(each.verdict == "fail" for each in found):
                    found.append(_about(use, check_use(use)))
                    skipped |= {f"{name}: {what}": why for what, why in found[-1].skipped.items()}
        skipped |= {name: "no gradient was asked of it" for name in self._calls if name not in reports}
        verdicts = [min(found, key=_rank) for found in reports.values()]
        if not verdicts:
            return Report("inconclusive", "the block differentiated no custom op", skipped=skipped)
        worst, count = min(verdicts, key=_rank), sum(map(len, reports.values()))
        message = "\n".join(each.message for each in sorted(verdicts, key=_rank) if not each)
        message = message or f"in {count} of {self._calls.total()} calls, {worst.message}"
        return replace(worst, message=message, checked=tuple(reports), skipped=skipped)


def _kind(x: Any, use: Use) -> object:
    if hasattr(x, "dtype"):
        return tuple(getattr(x, "shape", ())), x.dtype, any(x is each for each in use.needed)
    return x if isinstance(x, int | float | str) else type(x)


def _about(use: Use, report: Report) -> Report:
    if report.verdict == "inconclusive":
        return replace(report, message=f"for {use.name}, called at {use.line}, {report.message}")
    return report if report else naming(report, use)


def _rank(report: Report) -> tuple[int, float]:
    """The worst comes first."""
    return ["fail", "inconclusive", "pass"].index(report.verdict), -report.resolution if report else 0
