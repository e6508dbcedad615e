"""Products, norms, solvers and decompositions."""

from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse

import minigrad as mg

from .makers import ANY, CUBE, FLOAT, POSITIVE, ROW, Case, Data, N, X, op, syntax

SQUARE, STACK = Data((N, N), -1, 1, ridge=3), Data((2, N, N), -1, 1, ridge=3)
TALL, WIDE = Data((2, 4, 2), -1, 1, ridge=2), Data((2, 2, 4), -1, 1, ridge=2)
IMAGES, CHANNELS = Data((N, 2, 2, 3)), Data((2,))
ORDERS = [1, -1, 2, -2, np.inf, -np.inf]


def normalize(x, ord=2, axis=None, eps=1e-12):
    return x / np.maximum(np.linalg.vector_norm(x, ord=ord, axis=axis, keepdims=True), eps)


def l2_normalization(x, mode="instance", eps=1e-10):
    axes = {"instance": (1, 2, 3), "channel": 1, "spatial": (2, 3)}[mode]
    return x / np.sqrt(np.sum(x * x, axes, keepdims=True) + eps)


def sine_of_matrices(a, f):
    values, vectors = np.linalg.eigh(a)
    return vectors * np.sin(values)[..., None, :] @ vectors.mT


def instance_norm(x, weight=1, bias=0, eps=1e-5):
    out = (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + eps)
    return out * np.reshape(weight, (-1, 1, 1)) + np.reshape(bias, (-1, 1, 1))


def solve_triangular(a, b, **options):
    def one(a, b):
        return scipy.linalg.solve_triangular(a, b, **options)

    if b.ndim < 2:
        return one(a, b)
    return np.vectorize(one, [float], signature="(n,n),(n,k)->(n,k)")(a, b)


def complement(basis):
    """What is well defined of the columns that `TALL` lacks: the projection on their space."""
    return basis[..., :2], basis[..., 2:] @ basis[..., 2:].conj().mT


def cho_solve(c, b, lower):
    return solve_triangular(c, solve_triangular(c, b, lower=lower, trans=int(not lower)), lower=lower, trans=int(lower))


def our_cho_solve(c, b, lower):
    return mg.linalg.cho_solve((c, lower), b)


def in_parts(function):
    """A function with complex results, as one with real results of the type of a float operand."""

    def call(a):
        results = y if isinstance(y := function(a), tuple) else [y]
        parts = [part for y in results for part in (y.real, y.imag)]
        return tuple([part.astype(a.dtype) if a.dtype.kind in "fV" else part for part in parts])

    return call


def expm(a):
    return scipy.linalg.expm(a.mT.mT.astype(float))  # `mT` refuses a number, as we do


SPARSE = scipy.sparse.csr_array(np.array([[0, 2, 0, -1], [0, 0, 0, 0], [3, 0, 0, 1]], np.int8))


CASES = [
    syntax("sparse @ x", lambda x: SPARSE @ x, Data((4, N))),
    syntax("x @ sparse", lambda x: x @ SPARSE.T, X),
    op("outer", X, ROW, **ANY),
    op("kron", X, Data((2,))),
    op("cross", Data((N, 3)), Data((3,))),
    op("tensordot", CUBE, X, **ANY),
    op("tensordot", ROW, X, axes=0),
    op("tensordot", CUBE, Data((4, 1, 2)), axes=([0, -1], [2, 0])),
    op("trace", X, **ANY),
    op("trace", CUBE, offset=1, axis1=-2, axis2=2),
    syntax("np.inner", np.inner, CUBE, X),
    syntax("np.vecdot", np.vecdot, CUBE, X),
    op("einsum", "bij,kj->bki", CUBE, X, **ANY),
    op("einsum", "...ii,...j", STACK, Data((1, 2))),
    op("einsum", "bij,ij,j->bi", CUBE, Data((N, 1)), ROW, optimize=True),
    op("normalize", X, ref=normalize),
    *[op("normalize", X, ref=normalize, ord=ord, axis=1) for ord in (1, 3, np.inf)],
    op("normalize", CUBE, ref=normalize, axis=(0, 2), eps=5.0),
    *[op("l2_normalization", IMAGES, ref=l2_normalization, mode=mode) for mode in ("instance", "channel", "spatial")],
    op("l2_normalization", IMAGES, ref=l2_normalization, eps=2.0),
    op("instance_norm", IMAGES, ref=instance_norm, eps=0.5),
    Case(
        "instance_norm affine",
        lambda x, weight, bias: mg.nn.functional.instance_norm(x, weight=weight, bias=bias),
        instance_norm,
        [IMAGES, CHANNELS, CHANNELS],
    ),
    op("linalg.norm", CUBE),
    op("linalg.vector_norm", CUBE, ord=3, axis=(0, 2)),
    op("linalg.norm", CUBE, axis=1, keepdims=True),
    *[op("linalg.norm", X, ord=ord, axis=1) for ord in (0, 1, 3, 0.5, np.inf, -np.inf)],
    op("linalg.norm", POSITIVE, ord=-1.5, axis=-1),
    *[op("linalg.norm", TALL, ord=ord, axis=(2, 1)) for ord in ("fro", "nuc", *ORDERS)],
    # Spelled out, since older NumPy has no 2-norm of an empty matrix
    op("linalg.norm", SQUARE, ord=2, keepdims=True, ref=lambda x, **_: np.linalg.svdvals(x).max(initial=0)[None, None]),
    syntax("np.linalg.vector_norm", lambda x: np.linalg.vector_norm(x, axis=(0, 2), ord=3), CUBE),
    syntax("np.linalg.matrix_norm", np.linalg.matrix_norm, CUBE),
    op("linalg.solve", STACK, Data((N,))),
    op("linalg.solve", SQUARE, Data((2, N, 2))),
    op("linalg.solve_triangular", SQUARE, Data((N,)), ref=solve_triangular, lower=True),
    op("linalg.solve_triangular", STACK, Data((N, 2)), ref=solve_triangular, check_finite=True),
    op("linalg.solve_triangular", SQUARE, Data((2, N, 1)), ref=solve_triangular, trans="T", unit_diagonal=True),
    *[
        Case(f"linalg.cho_solve {lower=}", partial(our_cho_solve, lower=lower), partial(cho_solve, lower=lower), inputs)
        for lower, inputs in ((True, [SQUARE, Data((N,))]), (False, [STACK, Data((N, 2))]))
    ],
    op("linalg.lstsq", Data((4, 2), -1, 1, ridge=2), ROW),
    op("linalg.lstsq", Data((2, 4), -1, 1, ridge=2), Data((2, 3))),
    op("linalg.expm", Data((2, N, N), -1, 1), ref=expm),
    Case("linalg.eig", in_parts(mg.linalg.eig), in_parts(np.linalg.eig), [STACK], "f"),
    Case("linalg.eigvals", in_parts(mg.linalg.eigvals), in_parts(np.linalg.eigvals), [STACK]),
    op("linalg.inv", STACK),
    op("linalg.det", Data((2, N, N), -1, 1)),
    op("linalg.slogdet", Data((2, N, N), -1, 1, ridge=-3)),
    op("linalg.cholesky", STACK),
    op("linalg.cholesky", SQUARE, upper=True),
    op("linalg.eigh", STACK, **FLOAT),
    op("linalg.eigh", SQUARE, UPLO="U", **FLOAT),
    op("linalg.eigvalsh", STACK),
    op("linalg.matrix_function", STACK, f=mg.sin, ref=sine_of_matrices),
    op("linalg.svdvals", TALL),
    op("linalg.matrix_rank", TALL, differentiable=False),
    op("linalg.pinv", Data((3, 2), -1, 1, ridge=2)),
    op("linalg.matrix_power", SQUARE, 3),
    op("linalg.svd", SQUARE, **FLOAT),
    *[op("linalg.svd", x, full_matrices=False, **FLOAT) for x in (TALL, WIDE)],
    op("linalg.svd", WIDE, compute_uv=False),
    op("linalg.svd", STACK, compute_uv=False, hermitian=True),
    syntax("np.linalg.svd full U", lambda a: complement(np.linalg.svd(a).U), TALL, **FLOAT),
    syntax("np.linalg.svd full Vh", lambda a: complement(np.linalg.svd(a).Vh.mT), WIDE, **FLOAT),
    *[op("linalg.qr", x, **FLOAT) for x in (SQUARE, TALL, WIDE)],
    op("linalg.qr", TALL, mode="r"),
    syntax("np.linalg.qr complete Q", lambda a: complement(np.linalg.qr(a, "complete").Q), TALL, **FLOAT),
    syntax("np.linalg.qr complete R", lambda a: np.linalg.qr(a, "complete").R, TALL),
]
