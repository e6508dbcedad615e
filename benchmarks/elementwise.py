"""Every elementwise op of floats by itself, under `mg.jit` and in NumPy."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from operator import pow as power
from typing import Any

import numpy as np

from .report import VERDICT, Report, mean, ratio, table
from .runner import Figures, bursts, check_agreement, in_turns

SIZE = 1 << 18
DTYPES = "float32", "float64"
# The ops by the ranges of their operands. For one that NumPy lacks, eager mode is the formula in NumPy.
RANGES = {
    ((-9, 9),): "negative abs sign square reciprocal cbrt floor ceil trunc rint isnan isinf isfinite signbit relu exp"
    " exp2 expm1 sin cos tan arctan sinh cosh tanh arcsinh sigmoid erf erfc ndtr log_ndtr i0 i1 **3 **-2 **7",
    ((1, 30),): "sqrt log log2 log10 log1p arccosh gamma gammaln digamma **1.7",
    ((0, 1),): "arcsin arccos arctanh erfinv ndtri",
    ((-9, 9), (-9, 9)): "add subtract multiply divide floor_divide remainder maximum minimum copysign nextafter hypot"
    " arctan2 logaddexp equal less",
    ((0, 9), (-3, 3)): "power",
}
OPS = {name: ranges for ranges, names in RANGES.items() for name in names.split()}


def calls(name: str, dtype: str) -> dict[str, Callable[[], Any]]:
    import minigrad as mg

    rng = np.random.default_rng(0)
    arrays = [rng.uniform(*limits, SIZE).astype(dtype) for limits in OPS[name]]
    if name.startswith("**"):
        exponent = float(name[2:])
        ours = theirs = lambda x: power(x, exponent)
    else:
        ours = getattr(mg, name, None) or getattr(np, name)
        theirs = getattr(np, name, ours)
    return {"numpy": partial(theirs, *arrays), "mg.jit": partial(mg.jit(ours, strict=True), *map(mg.tensor, arrays))}


def _times(name: str, dtype: str, options: Namespace) -> Figures:
    contenders = calls(name, dtype)
    check_agreement(name, {each: np.asarray(call(), float) for each, call in contenders.items()}, 1e-5, 1e-7)
    turns = {each: bursts(call, options.burst / 20) for each, call in contenders.items()}
    return in_turns(turns, options.rounds, lambda each: next(turns[each]))


def section(report: Report, options: Namespace) -> Iterator[str]:
    heads = [head for dtype in DTYPES for head in (f"NumPy, {dtype}", "mg.jit", "Over NumPy", *VERDICT)]
    rows, speed_ups = [[f"An element of {SIZE:,} (ns)", *heads]], []
    for name in OPS:
        rows.append([f"`{name}`"])
        for dtype in DTYPES:
            times = _times(name, dtype, options)
            speed_ups.append(ratio(times["numpy"], times["mg.jit"]))
            rows[-1] += [*[f"{time / SIZE * 1e9:.2f}" for time in times.values()], *report.judge(speed_ups[-1], 1)]
    yield table(rows)
    yield f"Over NumPy, as a geometric mean: {mean(speed_ups):.2f}x."
