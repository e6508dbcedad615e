"""Elementary and special functions, rounding, closeness, and running extremes."""

from decimal import ROUND_HALF_DOWN, ROUND_HALF_UP, Decimal

import numpy as np
from scipy import special

import minigrad as mg
from minigrad.ops.elementwise.incomplete_gamma import GammaDraw, GammaincRatio

from .makers import (
    ANY,
    AXES,
    COLUMN,
    CUBE,
    DISCRETE,
    FLOAT,
    MADE,
    POSITIVE,
    POSITIVE_ROW,
    ROW,
    SCANS,
    WITH_NAN,
    Case,
    Data,
    N,
    X,
    op,
    syntax,
)

UNIT, ABOVE_ONE, WIDE = Data((N, 4), -0.9, 0.9), Data((N, 4), 1.2), Data((N, 4), -300, 300)
BETWEEN_POLES, COMPLEX = Data((N, 4), -2.8, -2.2), np.array([1 + 2j, -3j, 4], np.complex64)


def running(ufunc, start):
    def reference(x, axis=None, exclusive=False, reverse=False):
        x = x.astype(float) if ufunc is np.logaddexp else x
        rows = np.moveaxis(x.ravel() if axis is None else x, axis or 0, 0)
        limits = (False, True) if x.dtype == bool else (-np.inf, np.inf)
        limits = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind == "i" else limits
        out = np.empty_like(rows)
        for i in range(len(rows)):
            out[i] = ufunc.reduce(
                rows[i + exclusive :] if reverse else rows[: i + 1 - exclusive], initial=limits[start]
            )
        return np.moveaxis(out, 0, axis or 0)

    return reference


def decimal_round(x, decimals=0, ties="away"):
    def one(value):
        mode = ROUND_HALF_UP if ties == "away" or value < 0 else ROUND_HALF_DOWN
        return Decimal(value).quantize(Decimal(f"1e{-decimals}"), mode)

    return np.array([one(value) for value in x.ravel().tolist()], x.dtype).reshape(x.shape)


def bounded(name, reference, reverse):
    """An exclusive scan and its reference, without the infinite start, at which there is no slope to compare."""
    options = {"axis": 1, "exclusive": True, "reverse": reverse}
    return lambda x: mg.clip(getattr(mg, name)(x, **options), -9, 9), lambda x: np.clip(reference(x, **options), -9, 9)


RUNNING = {"cummax": running(np.maximum, 0), "cummin": running(np.minimum, 1), "logcumsumexp": running(np.logaddexp, 0)}
INCLUSIVE = [options for options in SCANS if not options.get("exclusive")]


def ratio_at_one(like):
    """At `a = x = 1`, from the series of `gammainc`. Like a draw, it has its derivatives tested with the samplers."""
    shifted = np.arange(2, 30)
    return np.full_like(like, -(special.digamma(shifted) / special.gamma(shifted)).sum())


CASES = [
    # Arithmetic
    op("reciprocal", POSITIVE, **FLOAT),
    *[op("cbrt", x) for x in (POSITIVE, BETWEEN_POLES)],
    op("reciprocal", POSITIVE, ref=lambda x: 1 / x),
    *[op(name, X) for name in ("positive", "absolute", "real", "imag", "conj")],
    *[op(name, COMPLEX, float_type="float32", **MADE) for name in ("real", "imag", "conj")],
    op("nan_to_num", COMPLEX, **MADE),
    *[op(name, COLUMN, ROW) for name in ("hypot", "copysign", "logaddexp", "arctan2", "atan2")],
    syntax("np.nextafter", np.nextafter, COLUMN, ROW, **FLOAT),
    *[op(name, POSITIVE, POSITIVE_ROW) for name in ("mod", "pow")],
    op("concat", [X, COLUMN], axis=1),
    op("nan_to_num", WITH_NAN, **ANY),
    op("nan_to_num", WITH_NAN, nan=2.5, posinf=7, neginf=-7),
    op("clip", X, a_min=-1, a_max=2),
    # Elementary functions
    *[op(name, X) for name in ("expm1", "exp2", "arctan", "atan", "sinh", "cosh", "arcsinh", "asinh")],
    *[op(name, POSITIVE) for name in ("log1p", "log2", "log10")],
    *[op(name, UNIT) for name in ("tan", "arcsin", "asin", "arccos", "acos")],
    *[op(name, UNIT, **FLOAT) for name in ("arctanh", "atanh")],
    *[op(name, ABOVE_ONE) for name in ("arccosh", "acosh")],
    *[op(name, X) for name in ("radians", "degrees")],
    *[syntax(function.__name__, function, X) for function in (np.deg2rad, np.rad2deg)],
    op("xlogy", COLUMN, POSITIVE_ROW, ref=special.xlogy),
    # Special functions
    *[op(name, X, ref=getattr(special, name)) for name in ("erf", "erfc")],
    *[op(name, X, ref=getattr(special, name)) for name in ("ndtr", "log_ndtr", "i0e", "i1", "i1e")],
    op("i0", X),
    op("ndtri", Data((N, 4), 0.01, 0.99), ref=special.ndtri, **FLOAT),
    op("gamma", POSITIVE, ref=special.gamma),
    op("gamma", BETWEEN_POLES, ref=special.gamma, **FLOAT),
    op("polygamma", 2, POSITIVE, ref=special.polygamma),
    op("betaln", Data((N, 4), 1.5, 20), Data((4,), 1.5), ref=special.betaln),
    Case("gamma_draw", lambda a: GammaDraw()(a.detach(), mg.ones_like(a)), np.ones_like, [POSITIVE], "f", False),
    Case(
        "gammainc ratio",
        lambda x: GammaincRatio(1)((x < 9).astype(x.dtype), mg.zeros_like(x)),
        ratio_at_one,
        [X],
        "f",
        False,
    ),
    op("gammainc", Data((4,), 0.5, 5), Data((N, 4), 0.5, 5), ref=special.gammainc),
    op("erfinv", UNIT, ref=special.erfinv, **FLOAT),
    *[op(name, POSITIVE, ref=getattr(special, name)) for name in ("gammaln", "digamma")],
    *[op(name, BETWEEN_POLES, ref=getattr(special, name), **FLOAT) for name in ("gammaln", "digamma")],
    # Rounding
    *[op(name, X, **ANY) for name in ("floor", "ceil", "trunc")],
    op("fix", X, ref=np.trunc),
    op("rint", X, **FLOAT),
    *[op("round", WIDE, decimals=decimals) for decimals in (0, 1, -1)],
    *[op("round", WIDE, ref=decimal_round, decimals=d, ties=ties) for d in (0, -1) for ties in ("away", "down")],
    # Logic
    op("signbit", X, **DISCRETE),
    op("isclose", X, ROW, rtol=0.3, atol=0.5, **DISCRETE),
    op("isclose", WITH_NAN, WITH_NAN, equal_nan=True, **DISCRETE),
    *[op("allclose", X, ROW, ref=np.allclose, atol=atol, **DISCRETE) for atol in (0.1, 10)],
    op("array_equal", X, X, ref=np.array_equal, **DISCRETE),
    # Reductions and scans
    *[op("count_nonzero", CUBE, **axes, **DISCRETE) for axes in AXES[:5]],
    *[op(name, X, axis=1, dtype="float64", float_type="float64") for name in ("sum", "prod", "mean", "var", "std")],
    *[op(name, X, axis=1, dtype="float64", float_type="float64") for name in ("cumsum", "cumprod")],
    *[op(name, X, axis=1, dtype=dtype, **DISCRETE) for name in ("sum", "cumsum") for dtype in ("int8", "bool")],
    *[op(name, X, axis=1, correction=1) for name in ("var", "std")],
    *[op(name, CUBE, ref=ref, **options, **ANY) for name, ref in RUNNING.items() for options in INCLUSIVE],
    *[
        Case(f"{name} exclusive reverse={reverse}", *bounded(name, reference, reverse), [CUBE])
        for name, reference in RUNNING.items()
        for reverse in (False, True)
    ],
]
