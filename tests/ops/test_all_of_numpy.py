"""NumPy's functions on tensors, against the same calls on arrays. The names are those that `jax.numpy` has too."""

import re
import subprocess
import sys
import warnings

import numpy as np
import pytest

import minigrad as mg

NAMES = """
    abs absolute acos acosh add all allclose amax amin angle any append apply_along_axis apply_over_axes arccos arccosh
    arcsin arcsinh arctan arctan2 arctanh argmax argmin argpartition argsort argwhere around array_equal array_equiv
    array_split asin asinh astype atan atan2 atanh atleast_1d atleast_2d atleast_3d average bincount bitwise_and
    bitwise_count bitwise_invert bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor block
    broadcast_arrays broadcast_to cbrt ceil choose clip column_stack compress concat concatenate conj conjugate convolve
    copy copysign corrcoef correlate cos cosh count_nonzero cov cross cumprod cumsum cumulative_prod cumulative_sum
    deg2rad degrees delete diag diag_indices_from diagflat diagonal diff digitize divide divmod dot dsplit dstack
    ediff1d einsum empty_like equal exp exp2 expand_dims expm1 extract fabs fft.fft fft.fft2 fft.fftn fft.fftshift
    fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.ifftshift fft.ihfft fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2
    fft.rfftn fill_diagonal fix flatnonzero flip fliplr flipud float_power floor floor_divide fmax fmin fmod frexp
    full_like gcd geomspace gradient greater greater_equal heaviside histogram histogram2d histogram_bin_edges
    histogramdd hsplit hstack hypot i0 imag inner insert interp intersect1d invert isclose iscomplex iscomplexobj
    isfinite isin isinf isnan isneginf isposinf isreal isrealobj ix_ kron lcm ldexp left_shift less less_equal lexsort
    linalg.cholesky linalg.cond linalg.cross linalg.det linalg.diagonal linalg.eig linalg.eigh linalg.eigvals
    linalg.eigvalsh linalg.inv linalg.lstsq linalg.matmul linalg.matrix_norm linalg.matrix_power linalg.matrix_rank
    linalg.matrix_transpose linalg.multi_dot linalg.norm linalg.outer linalg.pinv linalg.qr linalg.slogdet linalg.solve
    linalg.svd linalg.svdvals linalg.tensordot linalg.tensorinv linalg.tensorsolve linalg.trace linalg.vecdot
    linalg.vector_norm linspace log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor
    logspace matmul matrix_transpose matvec max maximum mean median meshgrid min minimum mod modf moveaxis multiply
    nan_to_num nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanpercentile nanprod
    nanquantile nanstd nansum nanvar ndim negative nextafter nonzero not_equal ones_like outer packbits pad partition
    percentile permute_dims piecewise place poly polyadd polyder polydiv polyfit polyint polymul polysub polyval
    positive pow power prod ptp put put_along_axis quantile rad2deg radians ravel ravel_multi_index real reciprocal
    remainder repeat reshape resize result_type right_shift rint roll rollaxis roots rot90 round searchsorted select
    setdiff1d setxor1d shape sign signbit sin sinc sinh size sort sort_complex spacing split sqrt square squeeze stack
    std subtract sum swapaxes take take_along_axis tan tanh tensordot tile trace transpose trapezoid tril
    tril_indices_from trim_zeros triu triu_indices_from true_divide trunc union1d unique unique_all unique_counts
    unique_inverse unique_values unpackbits unravel_index unstack unwrap vander var vdot vecdot vecmat vsplit vstack
    where zeros_like
""".split()  # noqa: SIM905

random = np.random.default_rng(0)
nan, inf = np.nan, np.inf
DATA = {
    "s": np.array(0.7),
    "u": random.normal(size=3),
    "v": random.normal(size=6),
    "w": random.uniform(0.1, 0.9, 6),
    "t": np.array([0.0, 0.4, 1.1, 1.5, 2.7, 3.0]),  # increasing
    "m": random.normal(size=(3, 4)),
    "a": random.normal(size=(3, 3)) + 3 * np.eye(3),
    "x": random.normal(size=(2, 3, 4)),
    "long": random.normal(size=70),
    "holes": np.array([[1.5, nan, -2.0, 4.0], [nan, nan, nan, nan], [0.5, 3.0, 2.0, -1.0]]),
    "odd": np.array([0.0, -0.0, 1.0, -2.5, inf, -inf, nan, 1e-310, 1e300, 3.0]),
    "e": np.zeros(0),
    "em": np.zeros((0, 3)),
    "z": random.normal(size=6) + 1j * random.normal(size=6),
    "i": np.array([4, -6, 0, 9, 4, 12]),
    "j": np.array([2, 0, 1]),
    "k": np.array([[3, -7, 2], [10, 0, -128]], np.int8),
    "b": np.array([True, False, True, True, False, False]),
    "octets": np.array([[5, 200, 17], [255, 0, 64]], np.uint8),
}
SMOOTH = {"s", "u", "v", "w", "t", "m", "a", "x", "holes", "z"}  # where finite differences can be taken


def calls(names, *arguments):
    return [f"{name}({each})" for name in names.split() for each in arguments]


def lines(text):
    return [call.strip() for call in re.split("[;\n]", text) if call.strip()]


# These have tests of their own, and are here to be counted.
COMMON = [
    *calls(
        """abs absolute acos arccos asin arcsin atan arctan asinh arcsinh atanh arctanh cbrt ceil conj conjugate copy
        cos cosh deg2rad degrees exp exp2 expm1 floor
        imag isfinite isinf isnan log log10 log1p log2 logical_not negative
        positive rad2deg radians real reciprocal rint round around sign signbit sin sinh sqrt square tan tanh trunc fix
        all any amax amin max min argmax argmin argsort argwhere atleast_1d atleast_2d average count_nonzero cumprod
        cumsum diag diff flip flipud mean median nan_to_num nanmean nansum ndim nonzero ones_like zeros_like prod ravel
        shape size sort squeeze std sum var unique iscomplexobj isrealobj result_type i0""",
        "w",
    ),
    *calls("acosh arccosh", "w + 1"),
    *calls(
        """add allclose append arctan2 atan2 array_equal broadcast_arrays copysign divide dot equal floor_divide greater
        greater_equal hypot inner isclose isin kron less less_equal logaddexp logical_and logical_or logical_xor matmul
        maximum meshgrid minimum mod multiply nextafter not_equal outer pow power remainder subtract true_divide vecdot
        linalg.vecdot""",
        "w, v",
    ),
    *calls("bitwise_and bitwise_or bitwise_xor left_shift right_shift bitwise_left_shift bitwise_right_shift", "i, 2"),
    *calls("bitwise_invert bitwise_not invert bincount", "j"),
    *calls("column_stack concat concatenate hstack stack vstack", "[v, w]"),
    *calls("array_split split full_like pad percentile repeat roll take tile", "v, 2"),
    *calls("diagonal fliplr matrix_transpose permute_dims transpose trace tril triu unstack", "m"),
    *calls(
        """linalg.cholesky linalg.det linalg.eigvalsh linalg.inv linalg.matrix_norm linalg.matrix_rank linalg.norm
        linalg.pinv linalg.qr linalg.slogdet linalg.svdvals linalg.vector_norm linalg.eig linalg.eigvals linalg.eigh
        linalg.svd""",
        "a @ a.T",
    ),
    *calls(" ".join(name for name in NAMES if name.startswith("fft.")), "m"),
    *lines("""
        astype(v, np.int64); broadcast_to(u, (2, 3)); clip(v, 0, 1); cross(u, a); linalg.cross(u, a); einsum("ij->j", m)
        empty_like(e); expand_dims(v, 0); interp(w, t, v); linspace(s, 2, 4); moveaxis(x, 0, 2); swapaxes(x, 0, 2)
        quantile(v, 0.3); reshape(v, (2, 3)); searchsorted(t, v); take_along_axis(v, j, 0); tensordot(x, m)
        where(b, v, w)
        unravel_index(j, (2, 2)); linalg.tensordot(x, m); linalg.matrix_power(a, 2); linalg.solve(a, u)
        linalg.lstsq(m.T, v[:4])
    """),
]

# The shapes of the results follow from those of the operands.
STATIC = [
    *calls("angle fabs modf frexp spacing sinc isneginf isposinf iscomplex isreal", "m", "odd", "i", "e", "s"),
    *calls("angle sinc iscomplex isreal sort_complex", "z"),
    *calls("fmax fmin fmod divmod heaviside logaddexp2 float_power", "w, v", "odd[:, None], odd", "i, 4", "0.3, w"),
    *calls("fmod gcd lcm", "i[:, None], i", "k, k[::-1]", "octets, 6", "i[:0], 2"),
    *calls("nanmax nanmin nanprod nanvar nanstd nanmedian ptp", "holes", "holes, -1", "x, (0, 2), keepdims=True", "i"),
    *calls("nanmax nanmin nanprod nanvar nanstd nanmedian ptp", "em, 1", "s", "m, axis=0"),
    *calls("nanargmax nanargmin nancumsum nancumprod", "holes", "holes, 0", "m, axis=-1", "i", "em, 1"),
    *calls("nanvar nanstd", "holes, 1, ddof=1", "holes, 0, ddof=2", "z", "e", "m, correction=1"),
    *calls("nanquantile nanpercentile", "holes, 0.3", "holes, w, -1", "x, [0, 1], (0, 1), keepdims=True", "i, 0.5"),
    *calls("cumulative_sum cumulative_prod", "v", "m, axis=-1, include_initial=True", "k, axis=0", "s", "e"),
    *calls("convolve correlate", *[f"{pair}, {mode!r}" for mode in ("full", "same", "valid") for pair in
        ("v, u", "u, v", "v[:4], w[:5]", "w[:5], v[:4]", "v, w")]),
    *calls("convolve correlate", "i, j", "z, z[:2]", "b, b[:3]", "long, long[2:], 'full'", "odd[:3], odd[3:7], 'full'"),
    *calls("gradient", "v", "m", "i", "v, t", "v, t, edge_order=2", "m, s, edge_order=2", "m, 2, t[:4]", "x, axis=-1"),
    *calls("gradient", "holes, axis=1", "holes[0], [0, 2, 4, 6]", "z, 0.1", "v[:2]", "octets[0] // 2"),
    *calls("trapezoid", "v", "v, t", "m, dx=s, axis=0", "x, u, axis=1", "m, m * m", "i", "e", "z", "x, m"),
    *calls("unwrap", "5 * v", "9 * m, axis=0", "i, period=4", "i, period=5", "9 * v, 5", "v, period=0.7", "e", "holes"),
    *calls("ediff1d", "m", "i, 7, [1, 2]", "v, to_begin=u", "e", "s"),
    *calls("cov corrcoef", "m", "v, w", "m, rowvar=False", "v", "k", "z, v", "m, m[0] ** 2", "v, w, rowvar=False"),
    *calls("cov", "m, bias=True", "m, ddof=2", "m, fweights=[1, 2, 0, 3], aweights=w[:4]", "m[:1], rowvar=False"),
    *calls("histogram histogram_bin_edges", "v", "m, 3, (-1, 1)", "v, t", "i, 6", "e", "s", "v, [-1, 0, 2]"),
    *calls("histogram", "v, 3, weights=w", "v, t, density=True, weights=w", "odd, 4, (-3, 3)", "i, 3, density=True"),
    *calls("histogram2d", "v, w, 2", "v, w, (2, 3), weights=t", "v, w, t", "v, w, [t, 2], density=True", "i, i, 3"),
    *calls("histogramdd", "m.T, 2", "[v, w], (2, 3), [(-1, 1), None]", "v, 3, density=True", "em, 2"),
    *calls("digitize", "v, t", "t, t, True", "t, t[::-1]", "t, t[::-1], right=True", "odd, [0, 1.5]", "i, j[:0]"),
    *calls("atleast_3d diagflat", "s", "v", "m", "x", "e"),
    *calls("dstack", "[v, w]", "[m, m]", "[x, x]", "[s, 2]"),
    *calls("hsplit vsplit dsplit", "x, 1", "x, [1, 2]"),
    *calls("block", "[[a, m], [u, v[:4]]]", "[u, 1, v]", "[[[s]], [[2]]]", "m", "[[i], [v]]"),
    *calls("rot90", "m", "m, 2", "x, -1, (2, 0)", "m, 4", "em"),
    *calls("rollaxis", "x, 2", "x, 0, 3", "x, -1, 1", "x, 0, -1", "x, 1, 1"),
    *calls("resize", "v, (2, 4)", "m, 5", "e, (2, 2)", "v, 0", "v, ()"),
    *calls("delete", "v, 1", "m, [0, -1], -1", "m, slice(1, None, 2), 1", "m, 5", "u, [True, False, True]", "v, []"),
    *calls("insert", "v, 1, s", "m, 1, u, 1", "m, [1], u[:, None], -1", "v, [4, 0, 4], u", "i, 2, 1.5", "e, 0, u"),
    *calls("lexsort", "(v, i)", "k", "(k, -k), 0", "(z,)", "(odd,)", "(e, e)"),
    *calls("choose", "j, [u, 5, a]", "i, [v, w], mode='wrap'", "i, [v, w], mode='clip'", "j, a", "b, [v, 2]"),
    *calls("select", "[v > 0, b], [v, w]", "[v > 0], [i], s", "[e > 0], [e]"),
    *calls("ravel_multi_index", "(j, j), (3, 4)", "(i, 1), (3, 4), 'wrap', 'F'", "k, (3, 4), ('clip', 'wrap')"),
    *calls("packbits", "b", "k, 0", "i, bitorder='little'", "x > 0, -1", "b[:0]"),
    *calls("unpackbits", "octets", "octets, 0", "octets, -1, 30", "octets, count=-3, bitorder='little'"),
    *calls("bitwise_count", "i", "k", "octets", "b"),
    *calls("ldexp", "v, i", "odd[:, None], [-2100, -1074, -1030, 0, 1024, 2060]", "s, 3", "1.5, j"),
    *calls("logspace geomspace", "s, 3, 4", "w, 2, 3, False", "w, t + 1, 3, axis=-1", "s, 2, 1", "s, 2, 0", "z, 2j, 3"),
    *calls("diag_indices_from tril_indices_from triu_indices_from", "a"),
    *calls("polyval", "u, m", "[1, 2], s", "e, v", "j, i", "z, v", "m, v[:4]"),
    *calls("polyadd polysub", "u, v", "v, [1, 2]", "i, j", "s, e"),
    *calls("polyder polyint", "v", "v, 2", "i", "u, 0", "u, 4", "z"),
    *calls("polyfit", "t, v, 2", "t[:3], m, 1", "t, v, 1, w=w, cov=True", "t[:3], m, 1, cov='unscaled'", "i, i * i, 1"),
    *calls("vander", "u", "u, 5, True", "i, 2", "e", "u, 0"),
    *calls("linalg.cond", "a", "m", "x, -2", "a, 1", "a, 'fro'", "a, -inf", "k * 0", "k[:, :2] * 0, 1"),
    *calls("add.outer subtract.outer maximum.outer less.outer divmod.outer", "u, m", "2, v", "i, e"),
    *calls(
        "add.reduce multiply.reduce maximum.reduce fmin.reduce logaddexp.reduce hypot.reduce logical_xor.reduce",
        *("m", "x, (0, -1), keepdims=True", "holes, 1", "m, None", "em, initial=1", "s"),
    ),
    *calls("subtract.reduce divide.reduce", "m", "m, -1, initial=2"),
    *calls("add.reduce gcd.reduce bitwise_and.reduce logical_or.reduce", "k", "i[:0]", "octets, 1", "i[1:2]"),
    *calls(
        " ".join(f"{name}.accumulate" for name in ("add", "multiply", "minimum", "subtract", "logical_and", "fmax")),
        *("m", "holes, -1", "k", "em", "v[:1]"),
    ),
    *lines("""
        angle(z, deg=True); sinc(t); logaddexp2(v, v); heaviside(i, s); logspace(0, 1, 3, base=w); geomspace(-w, -3, 3)
        nanmedian(e); nanmedian(odd[2:7]); nanargmax(m, 1, keepdims=True); nanprod(k, dtype=np.int8); nanmax(b)
        atleast_3d(v, s); diagflat(u, -1); hsplit(v, 3); ix_(j, [0, 1]); sort_complex(m); tril_indices_from(m, 1)
        apply_along_axis(np.sum, 1, x); apply_along_axis(np.outer, -2, x, [1, 2]); apply_along_axis(np.sort, 0, v)
        apply_over_axes(np.sum, x, [0, -1]); apply_over_axes(np.cumsum, m, 1); polyint(u, 2, [3, s]); poly(u); poly(e)
        vdot(m, m.T); vdot(z, z[::-1]); vdot(e, e); matvec(x, m[0]); vecmat(u, x); vecmat(z[:3], m); linalg.matmul(a, m)
        linalg.diagonal(x, offset=1); linalg.trace(x); linalg.trace(k, dtype=np.int8); linalg.matrix_transpose(x)
        linalg.outer(u, v); linalg.multi_dot([u, m, m.T, a, u]); linalg.multi_dot([a, m]); linalg.multi_dot([a, m, m.T])
        linalg.cond(z.reshape(2, 3))
        linalg.tensorinv(a[:, None]); linalg.tensorinv(a[..., None], 1); linalg.tensorsolve(a[..., None], u)
        linalg.tensorsolve(a[None], u, (0, 1)); add.reduce(v, dtype=np.int64); logaddexp.accumulate(v); add.reduce(b)
        partition(u, [0, 1]); partition(m, [0, 1, 2], -1); argpartition(m, (0, 1), 0); partition(a[0], (0, -1), None)
        put(+v, j, u); put(+m, [-1, 5, 5], u); put(+v, [7, -9, 2], u[:2], "wrap"); put(+v, i, s, "clip")
        put(s.copy(), 0, 2)
        put_along_axis(+m, j[:, None], u[:, None], 1); put_along_axis(+m, j, s, None); put(+v, [], [])
        place(+v, b, u[:2]); place(+m, m > 0, s); fill_diagonal(+m, u); fill_diagonal(+v[:, None], u[:2], True)
        fill_diagonal(+k, 1.5); fill_diagonal(a * a[:, None], 0)
    """),
]  # fmt: skip

# Here the values decide on sizes or types.
DYNAMIC = [
    *calls("unique_all unique_counts unique_inverse flatnonzero", "i", "holes", "e", "k", "v"),
    *calls("union1d intersect1d setdiff1d setxor1d", "i, [9, 4, 1]", "k, i", "e, v", "holes, holes[0]", "v, [0.1, 7]"),
    *calls("intersect1d setdiff1d setxor1d", "j, i[:4], assume_unique=True"),
    *calls("compress extract", "b, v", "j, m", "b[:0], e", "[0, 1], v"),
    *calls("trim_zeros", "j[1:]", "i * 0", "i * 0, 'b'", "e", "i * ~b, 'f'", "i * ~b, 'B'", "v * b"),
    *calls("polymul polydiv", "v, u", "u, v", "i, j", "j[1:], j", "z, u", "[1, 3, 2], j[::-2]", "u, s"),
    *calls("piecewise", "v, [v < 0, v > 0.3], [np.exp, 2, lambda y: y - y.mean()]", "v, v > 0, [s]", "i, [b], [1.5]"),
    *lines("""
        unique_values(j[1:2]); intersect1d(i, k, return_indices=True); compress(b[:3], m, 0); ix_(b, j); delete(v, j)
        delete(v, b); insert(v, j, u); array_equiv(u, [u, u]); array_equiv(u, v); array_equiv(v, w); polymul(j * 0, j)
        piecewise(s, [s < 0, s > 0], [1, np.sin]); poly(z); poly([z[0], z[0].conj()] * j[2]); poly(a); roots(v)
        roots(i[:3]); roots(j * 0); roots(j[1:]); roots(z)
    """),
]

REFUSED = lines("""
    nanargmax(holes, 1); nanmax(e); ptp(e); nanquantile(v, 2); cumulative_sum(m); convolve(e, v); convolve(m, v)
    gradient(v[:1]); gradient(v, u); gradient(m, t); ediff1d(i, 0.5); cov(x); cov(m, fweights=w[:4]); fabs(z); gcd(v, 2)
    cov(m, aweights=-w[:4]); histogram(odd); histogram(v, 0); histogram(v, v); histogram(v, 2, (1, 0)); digitize(v, v)
    histogram(v, weights=u); histogramdd(m, (1, 2)); vsplit(v, 2); dsplit(m, 2); block([[u], u]); block([(u, u)])
    block([u, []]); rot90(v); rollaxis(x, 0, 4); resize(v, -1); delete(v, 6); insert(v, 7, s); lexsort((u, v))
    choose(i, [v, w]); select([i], [v]); select([b], [v, w]); ravel_multi_index((j, j), (2, 3)); packbits(v)
    ldexp(v, w)
    unpackbits(i); geomspace(t, 1); diag_indices_from(m); polyder(v, -1); polyfit(u, v, 1); vander(m); partition(v, 6)
    linalg.cond(m, 1); linalg.outer(m, u); linalg.multi_dot([a]); linalg.tensorinv(x); matvec(u, u); vdot(u, v)
    put(+v, 6, 1); place(+v, b, []); fill_diagonal(+v, 0); compress(b, u); ix_(k); subtract.reduce(m, None); isposinf(z)
    maximum.reduce(e); subtract.reduce(e); less.reduce(v); add.accumulate(s); add.reduce(m, 2); trim_zeros(v, "x")
""")

UNSUPPORTED = {
    "histogram(v, 'auto')": "bins='auto' is not supported",
    "nanquantile(v, 0.5, method='lower')": "method",
    "nanmax(v, initial=0)": "initial",
    "polyfit(t, v, 1, full=True)": "full",
    "partition(z, 1)": "cannot order",
    "add.reduce(v, where=b)": "where",
    "add.at(v, j, 1)": r"add\.at takes no tensors",
    "add.reduceat(v, j)": r"add\.reduceat takes no tensors",
    "put(np.zeros(3), j, u)": "cannot write tensors into an array",
}

WRITERS = ("put", "put_along_axis", "place", "fill_diagonal")
UP_TO_ORDER_AND_SIGN = ("linalg.eig", "linalg.eigvals", "linalg.eigh", "linalg.svd")


def name_of(call):
    return call.partition("(")[0]


def function_of(call):
    """The call as a function that gives a list, and the names of the data that it takes."""
    name, _, arguments = call.partition("(")
    if not hasattr(np, name.partition(".")[0]):
        pytest.skip("this NumPy is older")
    used = sorted(DATA.keys() & set(re.findall(r"(?<![.'\"])\b[a-z]+\b", arguments)))

    def written(target, *rest):
        assert getattr(np, name)(target, *rest) is None
        return target

    def listed(result):
        return [y for part in result for y in listed(part)] if isinstance(result, tuple | list) else [result]

    source = f"lambda {', '.join(used)}: listed({'written' if name in WRITERS else f'np.{name}'}({arguments})"
    return eval(source, {"np": np, "inf": inf, "listed": listed, "written": written}), used


def on_arrays(function, arrays):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return function(*[np.array(x) if isinstance(x, np.generic) else x for x in arrays])


def assert_same(found, expected, tolerance=1e-6):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind)
        if theirs.dtype.kind in "fc":
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance * np.isfinite(theirs).all())
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_each_name_is_tested():
    assert len(set(NAMES)) == 348
    assert not set(NAMES) - {*map(name_of, COMMON + STATIC + DYNAMIC)}


@pytest.mark.parametrize("call", COMMON + STATIC + DYNAMIC)
def test_values_and_gradients(call):
    function, used = function_of(call)
    arrays = [DATA[name] for name in used]
    expected = on_arrays(function, arrays)
    if name_of(call) == "roots":
        expected = [expected[0].astype(complex)]
    if name_of(call) == "result_type":
        assert function(*map(mg.tensor, arrays)) == expected
        return
    found = on_arrays(function, map(mg.tensor, arrays)) if call in COMMON else function(*map(mg.tensor, arrays))
    if name_of(call) in UP_TO_ORDER_AND_SIGN:
        assert_same(*[[np.sort(abs(np.asarray(y)), None) for y in each] for each in (found, expected)])
        return
    assert_same(found, expected, 1e-11 if {*used} <= SMOOTH else 1e-6)
    if call not in COMMON and name_of(call) != "spacing":
        check_gradient(function, used)


def check_gradient(function, used):
    """Along one random direction, against central differences of NumPy's own results."""
    random, arrays = np.random.default_rng(1), [DATA[name] for name in used]

    def noise(like):
        return random.normal(size=like.shape) + (1j * random.normal(size=like.shape) if like.dtype.kind == "c" else 0)

    if not (steps := {at: 1e-6 * noise(arrays[at]) for at, name in enumerate(used) if name in SMOOTH}):
        return
    tensors = [mg.tensor(x, requires_grad=at in steps) for at, x in enumerate(arrays)]
    sides = [[x + sign * steps[at] if at in steps else x for at, x in enumerate(arrays)] for sign in (1, -1)]
    for y, above, below in zip(function(*tensors), *[on_arrays(function, side) for side in sides]):
        if np.asarray(above).dtype.kind in "fc" and np.size(above):
            with np.errstate(invalid="ignore"):
                change = (above - below) / 2
            is_used = abs(change) < 1e-3  # not at a jump, or NaN
            weights = np.where(is_used, noise(y), 0)
            total = mg.real(mg.where(is_used, y * weights, 0).sum())
            gradients = mg.gradients(total, [tensors[at] for at in steps], zeros=True, retain_graph=True)
            found = sum(np.vdot(g.numpy(), step).real for g, step in zip(gradients, steps.values()))
            assert found == pytest.approx(np.sum(np.where(is_used, change, 0) * weights).real, rel=1e-5, abs=1e-11)


FIRST = list({name_of(call): call for call in reversed(STATIC)}.values())


@pytest.mark.parametrize("call", FIRST)
def test_types(call):
    """float32 stays, and integers give the default float type."""
    function, used = function_of(call)
    arrays = [x.astype(np.float32) if x.dtype == np.float64 else x for x in map(DATA.get, used)]
    found = function(*map(mg.tensor, arrays))
    assert_same(found, on_arrays(function, arrays), 1e-4)
    widths = {y.dtype for y in found if y.dtype.kind == "f"}
    assert widths <= {mg.float64 if name_of(call) == "float_power" else mg.float32}


@pytest.mark.parametrize(
    "call", [pytest.param(call, marks=() if call in FIRST else pytest.mark.large) for call in STATIC]
)
def test_vmap_and_graphs(call):
    function, used = function_of(call)
    if name_of(call).endswith("_from"):
        return
    examples = [[DATA[name] * 0.9 if flag and name in SMOOTH else DATA[name] for name in used] for flag in (0, 1)]
    expected = [on_arrays(function, arrays) for arrays in examples]
    assert_same(mg.vmap(function)(*map(np.stack, zip(*examples))), list(map(np.stack, zip(*expected))))
    graph = mg.Graph.trace(function, *map(mg.tensor, examples[0]))
    assert_same(list(graph.run(*examples[1]).values()), expected[1])


@pytest.mark.large
@pytest.mark.parametrize("call", STATIC + DYNAMIC)
def test_jit(call):
    function, used = function_of(call)
    jitted, tensors = mg.jit(function), [mg.tensor(DATA[name]) for name in used]
    for _ in range(2):
        assert_same(jitted(*tensors), function(*tensors))


@pytest.mark.parametrize("call", REFUSED)
def test_what_numpy_refuses_is_refused(call):
    function, used = function_of(call)
    for convert in (np.array, mg.tensor):
        with pytest.raises((TypeError, ValueError, IndexError)):
            on_arrays(function, [convert(DATA[name]) for name in used])


@pytest.mark.parametrize(("call", "message"), UNSUPPORTED.items())
def test_what_is_not_supported_says_so(call, message):
    function, used = function_of(call)
    with pytest.raises((TypeError, ValueError), match=message):
        function(*[mg.tensor(DATA[name]) for name in used])


@pytest.mark.large
@pytest.mark.parametrize("call", [call for call in STATIC + DYNAMIC if name_of(call) not in WRITERS])
def test_any_one_operand_may_be_an_array(call):
    function, used = function_of(call)
    for plain in used if len(used) > 1 else ():
        found = on_arrays(function, [DATA[name] if name == plain else mg.tensor(DATA[name]) for name in used])
        assert_same(found, function(*[mg.tensor(DATA[name]) for name in used]))


def test_sinc_has_its_derivatives_at_zero():
    assert mg.hessian(np.sinc)(mg.tensor(0.0, mg.float64)).item() == pytest.approx(-(np.pi**2) / 3)


def test_a_custom_op_that_writes_with_numpy_is_called_back():
    class Hollow(mg.Op):
        def forward(self, x):
            y = x.copy()
            np.fill_diagonal(y.T, 0)
            return y

    a = mg.tensor(DATA["a"])
    assert_same([mg.jit(Hollow())(a), mg.vmap(Hollow())(a[None])[0]], [DATA["a"] * (1 - np.eye(3))] * 2)


def test_they_load_on_first_use_and_compile_whole_in_a_first_call():
    script = """if True:
        import sys, numpy as np, minigrad as mg
        assert "minigrad.compositions" not in sys.modules
        f = mg.jit(lambda x: np.fmax(np.polyval([1, 2], x), np.subtract.outer(x, x)) + np.gradient(x))
        f(mg.ones(4))
        assert "whole call" in f.explain(), f.explain()
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
