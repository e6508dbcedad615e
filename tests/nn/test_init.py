"""`nn.init` and `nn.utils`, against PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch
from scipy import stats

import minigrad as mg
from minigrad import nn


def filled(lib, name, shape, **options):
    weight = lib.nn.Parameter(lib.ones(shape) * 9)
    assert getattr(lib.nn.init, name)(weight, **options) is weight
    assert weight.is_leaf and weight.requires_grad
    return weight.detach().numpy()


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("zeros_", (), {}),
        ("ones_", (2,), {}),
        ("constant_", (2, 3), {"val": 0.3}),
        ("eye_", (2, 3), {}),
        ("dirac_", (4, 3, 4), {}),
        ("dirac_", (6, 2, 3, 2), {"groups": 2}),
    ],
)
def test_fixed_values_are_pytorchs(name, shape, options):
    assert_array_equal(filled(mg, name, shape, **options), filled(torch, name, shape, **options), strict=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 2, "std": 0.5}),
        ("trunc_normal_", {"std": 0.02}),
        ("trunc_normal_", {"mean": 1, "std": 2, "a": 0, "b": 1.5}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal_", {"gain": 3}),
    ],
)
def test_draws_are_distributed_as_pytorchs(name, options):
    mg.random.seed(0)
    torch.manual_seed(0)
    ours, theirs = (filled(lib, name, (100, 20, 3, 2), **options).ravel() for lib in (mg, torch))
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-3
    assert ours.std() == pytest.approx(theirs.std(), rel=0.03)
    first, second = (filled(mg, name, (2, 2), generator=mg.random.default_rng(1), **options) for _ in range(2))
    assert_array_equal(first, second)
    assert filled(mg, name, (3, 0), **options).shape == (3, 0)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (4, 4)])
def test_orthogonal(shape):
    assert_allclose(np.linalg.svd(filled(mg, "orthogonal_", shape, gain=2))[1], 2, rtol=1e-6)
    mg.random.seed(0)
    assert {np.sign(filled(mg, "orthogonal_", shape)[0, 0]) for _ in range(12)} == {-1, 1}


def test_sparse_zeroes_a_share_of_each_column():
    assert (filled(mg, "sparse_", (10, 4), sparsity=0.25) == 0).sum(0).tolist() == [3] * 4


@pytest.mark.parametrize(
    "name", ["linear", "conv2d", "conv_transpose1d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"]
)
def test_gains_are_pytorchs(name):
    for param in None, 0.2:
        assert nn.init.calculate_gain(name, param) == pytest.approx(torch.nn.init.calculate_gain(name, param))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.init.xavier_normal_(x), ValueError, r"xavier_normal_.*at least 2 axes.*\(3,\)"),
        (lambda x: nn.init.kaiming_normal_(mg.ones((1, 1)), mode="in"), ValueError, "mode.*'in'"),
        (lambda x: nn.init.calculate_gain("gelu"), ValueError, "gelu"),
        (lambda x: nn.init.trunc_normal_(x, a=3), ValueError, "a=3"),
        (lambda x: nn.init.normal_(x.astype(mg.int32)), TypeError, "normal_.*int32"),
        (lambda x: nn.init.zeros_(None), TypeError, "tensor.*NoneType"),
        (lambda x: nn.init.zeros_(x[:2]), TypeError, "sliced"),
        (lambda x: nn.utils.clip_grad_norm_(nn.Linear(1, 1), 1), TypeError, r"parameters\(\).*Linear"),
        (lambda x: nn.utils.clip_grad_norm_(x, -1), ValueError, "-1"),
        (lambda x: nn.utils.vector_to_parameters(mg.zeros(4), [x]), ValueError, r"\(3,\), not \(4,\)"),
    ],
)
def test_bad_arguments_change_nothing(call, error, message):
    x = mg.ones(3)
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [1, 1, 1]


def with_gradients(lib, scale=1.0, dtype=np.float32):
    rng = np.random.default_rng(0)
    parameters = [lib.nn.Parameter(lib.tensor(np.ones(shape, dtype))) for shape in [(3, 4), (), (5,), (2,)]]
    for each in parameters[:-1]:
        each.grad = lib.tensor(np.array(scale * rng.normal(size=each.shape), dtype))
    return parameters


def gradients(parameters):
    return np.concatenate([each.grad.numpy().ravel() for each in parameters[:-1]])


WAYS = pytest.mark.parametrize("jit", [lambda f: f, mg.jit(strict=True)], ids=["eager", "jit"])


@WAYS
@pytest.mark.parametrize("norm_type", [2, 1, 3.5, "inf"])
def test_clipping_by_norm_is_pytorchs(jit, norm_type):
    ours, theirs = with_gradients(mg), with_gradients(torch)
    clip = jit(lambda limit: nn.utils.clip_grad_norm_(ours, limit, norm_type))
    for limit in 100.0, 1.0, 0.5:
        assert_allclose(
            clip(limit).numpy(), torch.nn.utils.clip_grad_norm_(theirs, limit, norm_type), 1e-6, strict=True
        )
        assert_allclose(gradients(ours), gradients(theirs), rtol=1e-6, strict=True)


@WAYS
@pytest.mark.parametrize(("dtype", "scale"), [(np.float16, 2e4), (np.float32, 1e36), (np.float64, 1e300)])
def test_the_norm_does_not_overflow(jit, dtype, scale):
    parameters = with_gradients(mg, scale, dtype)
    before = gradients(parameters).astype(np.float64) / scale
    total = jit(lambda: nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True))()
    assert total.item() == pytest.approx(np.linalg.norm(before) * scale)
    assert_allclose(gradients(parameters), (before / np.linalg.norm(before)).astype(dtype), rtol=2e-3, strict=True)


@WAYS
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_norm_that_is_not_finite_can_raise(jit, bad):
    parameters = with_gradients(mg)
    clip = jit(lambda: nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True))
    clip()
    parameters[0].grad[0, 0] = bad
    before = gradients(parameters)
    with pytest.raises(RuntimeError, match=f"is {bad}"):
        clip()
    assert_array_equal(gradients(parameters), before)


def test_clipping_nothing():
    assert nn.utils.clip_grad_norm_(nn.Linear(1, 1).parameters(), 1).item() == 0
    assert nn.utils.clip_grad_norm_([], 1).item() == 0


@WAYS
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
@pytest.mark.parametrize("lazily", [nn.Module.parameters, lambda layer: filter(len, layer.parameters())])
@pytest.mark.filterwarnings("ignore::minigrad.JitWarning")
def test_a_used_up_generator_is_refused(jit, clip, lazily):
    def step():
        parameters = lazily(layer)
        clip(parameters, 1)
        clip(parameters, 1)

    layer = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="used-up generator"):
        jit(step)()


@WAYS
@pytest.mark.parametrize(("a", "b"), [(14, np.inf), (20, 20.1), (-np.inf, -80), (-2001, -2000), (9, 15)])
@pytest.mark.sampled(2)
def test_truncated_draws_far_from_the_mean(jit, a, b):
    draws = mg.zeros(500, mg.float64)
    mg.random.seed(0)
    jit(lambda: nn.init.trunc_normal_(draws, 1, 2, a, b))()
    shares = mg.random.default_rng(0).uniform(size=500, dtype=mg.float64).numpy()
    law = stats.truncnorm((a - 1) / 2, (b - 1) / 2, 1, 2)
    assert_allclose(draws, law.ppf(shares) if a > 0 else law.isf(shares), rtol=1e-10)


@WAYS
def test_clipping_by_value_is_pytorchs(jit):
    ours, theirs = with_gradients(mg), with_gradients(torch)
    jit(lambda: nn.utils.clip_grad_value_(ours, 0.5))()
    torch.nn.utils.clip_grad_value_(theirs, 0.5)
    assert_array_equal(gradients(ours), gradients(theirs), strict=True)


def test_parameters_pass_to_and_from_a_vector():
    layer = nn.Linear(2, 2)
    nn.utils.vector_to_parameters(np.arange(6.0), layer.parameters())
    assert (layer.weight.tolist(), layer.bias.tolist(), layer.bias.dtype) == ([[0, 1], [2, 3]], [4, 5], np.float32)
    (nn.utils.parameters_to_vector(layer.parameters()) ** 2).sum().backward()
    assert layer.bias.grad.tolist() == [8, 10]
