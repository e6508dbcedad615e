"""Attention over long sequences, which goes a block of queries at a time."""

import tracemalloc

import numpy as np
import pytest
from peers import torch

import minigrad as mg
import minigrad.nn.functional as F
from minigrad.compiler.cpu import arena


def outcome(library, attention, arrays, **options):
    inputs = [library.tensor(x, requires_grad=True) for x in arrays]
    out = attention(*inputs, **options)
    library.sin(out).sum().backward()
    return [x.detach().numpy() for x in (out, *[x.grad for x in inputs])]


@pytest.mark.parametrize("jit", [lambda f: f, pytest.param(mg.jit, marks=pytest.mark.large)], ids=["eager", "jit"])
@pytest.mark.parametrize("spread", [1, 30])
@pytest.mark.parametrize(
    ("queries", "keys", "mask"), [(515, 515, None), (130, 600, None), (700, 512, (700, 512)), (200, 513, (2, 1, 513))]
)
def test_against_pytorch(queries, keys, mask, spread, jit):
    rng = np.random.default_rng(0)
    arrays = [spread * rng.normal(size=(2, queries, 3)), rng.normal(size=(2, keys, 3)), rng.normal(size=(2, keys, 2))]
    if mask:
        mask = rng.random(mask) < 0.5
        mask[1] = False  # queries that see no key
    ours = jit(lambda *x: F.scaled_dot_product_attention(*x, mask, is_causal=mask is None))
    options = {"is_causal": True} if mask is None else {"attn_mask": torch.tensor(mask)}
    expected = outcome(torch, torch.nn.functional.scaled_dot_product_attention, arrays, **options)
    for actual, wanted in zip(outcome(mg, ours, arrays), expected):
        np.testing.assert_allclose(actual, wanted, atol=1e-10)


@pytest.mark.parametrize(("score", "size"), [(40, 1e30), (-33, 1e-33)])
def test_values_far_from_one(score, size):
    query, value = mg.full((130, 1), float(score)), mg.full((512, 1), size)
    np.testing.assert_allclose(F.scaled_dot_product_attention(query, mg.ones((512, 1)), value).numpy(), size, rtol=1e-4)


@pytest.mark.large
@pytest.mark.parametrize("operand", range(3))
def test_nan_spreads_as_far_in_compiled_code(operand):
    def attention(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True)

    arrays = np.random.default_rng(0).normal(size=(3, 600, 2))
    arrays[operand, 200 if operand else 20] = np.nan
    for actual, wanted in zip(outcome(mg, mg.jit(attention), arrays), outcome(mg, attention, arrays)):
        np.testing.assert_allclose(actual, wanted, atol=1e-10)


def gradient(x):
    return mg.gradients(F.scaled_dot_product_attention(x, x, x, is_causal=True).sum(), x)


def test_memory_grows_with_the_length():
    def peak(length):
        tracemalloc.start()
        gradient(mg.ones((1, length, 2), requires_grad=True))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(4096) < 5 * peak(1024)


@pytest.mark.large
def test_so_does_that_of_compiled_code(monkeypatch):
    def workspace(length):
        monkeypatch.setattr(arena, "SHARED", arena.Arena())
        (step := mg.jit(gradient))(mg.ones((1, length, 2), requires_grad=True))
        assert "whole" in step.explain()
        return max(arena.SHARED._needs.values())

    assert workspace(4096) < 5 * workspace(1024)
