"""The complex column of the table of ops: each case that takes complex numbers, to second order."""

import operator
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from op_cases import CASES
from op_cases.makers import Data
from peers import torch

import minigrad as mg


def parts(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def is_inexact(x):
    return "float" in str(x.dtype) or "complex" in str(x.dtype)


def without_phases(case):
    """A complex eigenvector or singular vector has an arbitrary phase, so only what lacks that has a gradient."""

    def well_defined(*inputs, function=case.function):
        match parts(function(*inputs)):
            case [values, vectors] if "eigh" in case.name:
                return values, vectors[..., :1, :].conj() * vectors
            case [u, s, vh]:
                return u[..., None] * vh[..., None, :, :], s, u[..., :1, :].conj() * u
            case [leading, projection]:
                return leading[..., :1, :].conj() * leading, projection
            case others:
                return others

    return well_defined if "eigh" in case.name or "svd" in case.name else None


def function_of(case):
    return without_phases(case) or case.function


def takes_complex(case):
    if not (case.differentiable and any(isinstance(x, Data) for x in case.inputs)):
        return False
    try:
        with warnings.catch_warnings(action="error"):
            case.function(*map(mg.tensor, case.arrays("complex128")))
    except (TypeError, np.exceptions.ComplexWarning):
        return False
    return True


COMPLEX_CASES = list(filter(takes_complex, CASES))


def each(is_quick):
    """Every case, but only some outside the large tests."""
    marked = [pytest.param(case, marks=() if is_quick(case) else pytest.mark.large) for case in COMPLEX_CASES]
    return pytest.mark.parametrize("case", marked, ids=lambda case: case.name)


def score(xp, results):
    """A real scalar that is neither linear nor holomorphic in the results."""
    total = 0
    for y in filter(is_inexact, results):
        y = xp.asarray(np.exp(1j * np.arange(1, 1 + np.prod(y.shape, dtype=int))).reshape(y.shape)) * y
        total = total + xp.sin(y.real / (2 + y.imag**2) + y.imag / 8).sum()
    return total


def to_second_order(xp, function, arrays):
    tensors = [xp.tensor(x, requires_grad=is_inexact(x)) for x in arrays]
    leaves, results = list(filter(is_inexact, tensors)), parts(function(*tensors))
    if xp is mg:
        first = mg.gradients(score(xp, results), leaves, create_graph=True, zeros=True)
        second = mg.gradients(score(xp, first), leaves, zeros=True)
    else:
        first = torch.autograd.grad(score(xp, results), leaves, create_graph=True, materialize_grads=True)
        second = torch.autograd.grad(score(xp, first), leaves, materialize_grads=True)
    return [[np.array(x.tolist()) for x in each] for each in (results, first, second)]


def in_pytorch(case):
    """PyTorch's function for a case, if it takes the same arguments."""
    name = case.name.split()[0]
    if name in ("linalg.cholesky", "linalg.eigh", "linalg.eigvalsh"):
        return None  # it spreads the gradient over both triangles; `test_complex.py` compares Hermitian matrices
    for library in (torch, torch.nn.functional) if case.calling else ():
        try:
            function = case.calling(operator.attrgetter(name)(library))
        except AttributeError:
            continue
        return function_of(case._replace(function=function))
    return None if case.calling else function_of(case)


@pytest.mark.filterwarnings("ignore")
def test_gradients_agree_with_pytorch():
    compared = []
    for case in COMPLEX_CASES:
        arrays = case.arrays("complex128")
        ours = to_second_order(mg, function_of(case), arrays)
        try:
            theirs = to_second_order(torch, in_pytorch(case), arrays)
            for a, b in zip(ours[0], theirs[0], strict=True):
                assert_allclose(a, b, atol=1e-9, strict=True)
        except Exception:  # PyTorch lacks the call or its derivatives, or means something else by it
            continue
        compared.append(case.name)
        for a, b in zip(ours[1] + ours[2], theirs[1] + theirs[2], strict=True):
            assert_allclose(a, b, rtol=1e-7, atol=1e-9, err_msg=case.name)
    assert len(compared) >= 170


@each(lambda case: case.name in ("sign", "linalg.svd", "linalg.slogdet", "fft.irfft n=5"))
def test_check_op(case):
    """Finite differences to second order, `vmap`, `jit` and graph files."""
    checked = mg.testing.check_op(function_of(case), *case.arrays("complex128"))
    assert checked.skipped.keys() == {"values"}


@each(lambda case: "linalg" in case.name)
def test_single_precision_stays_and_create_graph_changes_nothing(case):
    tensors = [mg.tensor(x, requires_grad=is_inexact(x)) for x in case.arrays("complex64")]
    leaves, loss = list(filter(is_inexact, tensors)), score(mg, parts(function_of(case)(*tensors)))
    recorded = mg.gradients(loss, leaves, create_graph=True, zeros=True)
    for x, a, b in zip(leaves, recorded, mg.gradients(loss, leaves, zeros=True)):
        assert a.dtype == b.dtype == x.dtype
        assert_allclose(a.numpy(), b.numpy(), rtol=1e-5, atol=1e-6)


@each(lambda case: "linalg" in case.name or "fft" in case.name)
def test_forward_mode_is_the_transpose_of_backward(case):
    arrays, function = case.arrays("complex128"), function_of(case)
    tangents = [np.exp(1j * np.arange(1, 1 + x.size)).reshape(x.shape) if x.dtype.kind == "c" else None for x in arrays]

    def f(*tensors):
        return score(mg, parts(function(*map(mg.asarray, tensors))))

    slopes = mg.grad(f, range(len(arrays)))(*arrays)
    expected = sum((slope.numpy().conj() * t).real.sum() for slope, t in zip(slopes, tangents) if t is not None)
    assert_allclose(mg.jvp(f, arrays, tangents)[1].item(), expected, 1e-7, 1e-8)
