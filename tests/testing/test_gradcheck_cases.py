"""The checker's verdicts on the cases of the benchmark, and the labels of those cases."""

import numpy as np
import pytest

import minigrad as mg
from benchmarks import checkers
from benchmarks.gradient_cases import CASES

RIGHT = [case for case in CASES if case.correct]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def inputs_of(case):
    return case.inputs(np.random.default_rng(0))


@each(CASES)
def test_verdict(case):
    report = mg.gradcheck(case.forward, *inputs_of(case), vjp=case.backward, raises=False)
    assert report.verdict == ("pass" if case.correct else "fail"), report


@each(RIGHT)
@pytest.mark.sampled(3)
def test_a_scaled_gradient_never_passes(case):
    inputs = inputs_of(case)
    factor = 1.001 if inputs[0].dtype == np.float64 else 1.1

    def scaled(grad, *arrays):
        *others, last = case.backward(grad, *arrays)
        return *others, factor * last.astype(np.float64)

    assert not mg.gradcheck(case.forward, *inputs, vjp=scaled, raises=False)


@each(CASES)
def test_the_label_agrees_with_pytorch(case):
    torch = pytest.importorskip("torch")
    inputs = inputs_of(case)
    tensors = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in inputs]
    y, own = case.reference(torch, *tensors), np.asarray(case.forward(*inputs))
    grad = np.random.default_rng(1).normal(size=own.shape).astype(own.dtype)
    expected = torch.autograd.grad(y, tensors, torch.tensor(grad.astype(np.float64)))
    errors = [
        np.linalg.norm(found.astype(np.float64) - exact.numpy()) / np.linalg.norm(exact.numpy())
        for found, exact in zip(case.backward(grad, *inputs), expected)
    ]
    assert (max(errors) < {8: 1e-4, 4: 1e-3, 2: 2e-2}[inputs[0].dtype.itemsize]) == case.correct


@pytest.mark.parametrize(("library", "checker"), [("torch", checkers.with_torch), ("jax", checkers.with_jax)])
def test_the_benchmark_is_fair_to_its_peers_on_an_easy_case(library, checker):
    pytest.importorskip(library)
    pair = [case for case in CASES if case.name.startswith("log determinant")]
    assert [checker(case, inputs_of(case), 0) for case in pair] == ["pass", "fail"]
