"""`np.convolve` of a long signal with many taps, which goes through a matrix product."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("size", [32, 36, 71])
def test_values_and_gradients(size, mode):
    random = np.random.default_rng(0)
    signal, taps = random.normal(size=9000), random.normal(size=size)
    found, pullback = mg.vjp(lambda a, v: np.convolve(a, v, mode), signal, taps)
    assert_allclose(found.numpy(), np.convolve(signal, taps, mode), atol=1e-13, strict=True)
    weights = random.normal(size=found.shape)
    for gradient, other in zip(pullback(weights), (taps, signal)):
        step = random.normal(size=gradient.size)  # the convolution is linear in each operand
        assert_allclose(gradient.numpy() @ step, weights @ np.convolve(step, other, mode), atol=1e-9)


@pytest.mark.parametrize("at", [0, 20, -1])
def test_a_nan_reaches_only_its_own_terms(at):
    for which in range(2):
        operands = [np.ones(9000), np.ones(38)]
        operands[which][at] = np.nan
        assert_allclose(np.convolve(*map(mg.tensor, operands)).numpy(), np.convolve(*operands))


def test_complex_numbers_under_vmap():
    signals, taps = np.exp(1j * np.arange(18000.0) ** 2).reshape(2, -1), np.exp(2j * np.arange(40.0))
    found = mg.vmap(lambda a: np.correlate(taps, a, "same"))(signals)
    assert_allclose(found.numpy(), [np.correlate(taps, a, "same") for a in signals], atol=1e-13)
