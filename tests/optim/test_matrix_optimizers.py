"""Muon and SparseAdam, which work on whole matrices and rows, against PyTorch."""

import numpy as np
import pytest
from jit_checks import eager, strict, way
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg

rng = np.random.default_rng(0)
MATRICES = [rng.normal(size=shape) for shape in [(3, 5), (6, 2)]]


def muon_path(lib, wrapper=eager, **settings):
    params = [lib.nn.Parameter(lib.tensor(x)) for x in MATRICES]
    optimizer = lib.optim.Muon(params, lr=0.02, **settings)

    @wrapper
    def step():
        optimizer.zero_grad()
        sum((p**4).sum() for p in params).backward()
        optimizer.step()

    for _ in range(6):
        step()
    assert wrapper is eager or way(step) == "whole"
    state = optimizer.state_dict()["state"][1]
    return np.concatenate([x.detach().numpy().ravel() for x in (*params, state["momentum_buffer"])])


@pytest.mark.parametrize(
    "settings",
    [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "ns_coefficients": (2, -1.5, 0.5)}],
)
def test_muon_follows_pytorch(settings, monkeypatch):
    ours = muon_path(mg, **settings)
    assert_allclose(ours, muon_path(torch, **settings), rtol=0.02, atol=0.01)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # the type that PyTorch iterates in
    assert_allclose(ours, muon_path(torch, **settings), rtol=1e-10)


def test_muon_compiles():
    assert_allclose(muon_path(mg, strict, ns_steps=2), muon_path(mg, ns_steps=2), rtol=1e-10)


@pytest.mark.large
def test_a_deferred_muon_notices_another_number_of_iterations():
    def path(wrapper):
        optimizer = mg.optim.Muon([p := mg.nn.Parameter(MATRICES[0])], lr=0.1)

        @wrapper
        def step(count):
            optimizer.param_groups[0]["ns_steps"] = count
            optimizer.zero_grad()
            (p**4).sum().backward()
            optimizer.step()

        for count in (1, 1, 1, 2):
            step(count)
        return p.numpy()

    assert_allclose(path(strict), path(eager), rtol=1e-10)


@pytest.mark.parametrize(
    ("param", "settings", "error", "message"),
    [
        (np.ones(3), {}, ValueError, r"shape \(3,\); give that one to AdamW"),
        (np.ones((2, 2), complex), {}, TypeError, "complex"),
        (MATRICES[0], {"adjust_lr_fn": "rms"}, ValueError, "adjust_lr_fn"),
        (MATRICES[0], {"ns_steps": 2.5}, ValueError, "ns_steps"),
        (MATRICES[0], {"ns_coefficients": (1, 2)}, ValueError, "three numbers"),
        (MATRICES[0], {"momentum": -1}, ValueError, "momentum"),
    ],
)
def test_what_muon_refuses(param, settings, error, message):
    with pytest.raises(error, match=message):
        mg.optim.Muon([mg.nn.Parameter(param)], **settings)


@pytest.mark.parametrize("wrapper", [eager, pytest.param(strict, marks=pytest.mark.large)])
def test_sparse_adam_follows_pytorch(wrapper):
    def path(lib, wrapper):
        table = lib.nn.Embedding.from_pretrained(lib.tensor(MATRICES[1]), False, padding_idx=4, sparse=True)
        optimizer = lib.optim.SparseAdam(list(table.parameters()), lr=0.1, betas=(0.8, 0.9), eps=0.01)

        @wrapper
        def step(rows):
            optimizer.zero_grad()
            (table(rows)[:, 0] ** 2).sum().backward()
            optimizer.step()

        for rows in [0, 0, 1], [2, 4, 1], [3, 3, 3], [0, 4, 2]:
            step(lib.tensor(rows))
        state = optimizer.state_dict()["state"][0]
        return [x.detach().numpy() for x in (table.weight, state["exp_avg"], state["exp_avg_sq"])]

    assert_allclose(path(mg, wrapper), path(torch, eager), rtol=1e-10)
