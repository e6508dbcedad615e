"""`mg.fft` with each of its options, against NumPy for values and PyTorch for gradients."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch

import minigrad as mg

rng = np.random.default_rng(0)
Z = rng.normal(size=(3, 4, 5)) + 1j * rng.normal(size=(3, 4, 5))
ONE_AXIS = [{}, {"n": 1}, {"n": 2}, {"n": 3}, {"n": 8}, {"n": 11}, {"axis": 1}, {"axis": 0, "n": 5}]
SEVERAL = [
    {},
    {"axes": (2, 0)},
    {"s": (5, 3), "axes": (0, 1)},
    {"s": (2, 8), "axes": (-1, -3)},
    {"s": (-1, -1), "axes": (1, 2)},
]
OPTIONS = dict.fromkeys(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"], ONE_AXIS)
OPTIONS |= {name + rank: SEVERAL for name in ("fft", "ifft", "rfft", "irfft") for rank in "2n"}


def data_for(name):
    return Z.real if name.startswith(("r", "ih")) else Z


def test_nothing_of_numpy_is_missing():
    assert set(mg.fft.__all__) == set(np.fft.__all__)


@pytest.mark.parametrize("name", OPTIONS)
def test_values_and_gradients(name):
    for options in [{**options, "norm": norm} for options in OPTIONS[name] for norm in (None, "ortho", "forward")]:
        x = data_for(name)
        y, pullback = mg.vjp(lambda x, options=options: getattr(np.fft, name)(x, **options), x)
        assert_array_equal(y.numpy(), getattr(np.fft, name)(x, **options), strict=True)
        given, grad = torch.tensor(x, requires_grad=True), np.exp(y.numpy() / 20)
        if -1 in options.get("s", ()):  # for the last axis of `irfftn`, PyTorch means the default by that
            options["s"] = x.shape[1:]
        theirs = getattr(torch.fft, name)(given, **{"dim" if "ax" in key else key: v for key, v in options.items()})
        theirs.backward(torch.tensor(grad))
        assert_allclose(pullback(grad)[0].numpy(), given.grad.resolve_conj().numpy(), atol=1e-11, err_msg=str(options))


@pytest.mark.parametrize("name", OPTIONS)
def test_long_transforms_in_single_precision(name):
    x = np.tile(data_for(name), (1, 5, 7)).transpose(0, 2, 1)[::-1]
    narrow = x.astype("F" if x.dtype.kind == "c" else "f")
    for norm in None, "forward":
        ours, wide = getattr(mg.fft, name)(narrow, norm=norm), getattr(np.fft, name)(x, norm=norm)
        assert_allclose(ours.numpy(), wide, atol=1e-6 * abs(wide).max())


def test_types():
    assert [mg.fft.rfft(mg.ones(4, dtype)).dtype for dtype in ("int8", "float16", "float64")] == ["F", "F", "D"]
    assert mg.fft.irfft(mg.ones(4, mg.complex64)).dtype == mg.fft.fftfreq(4).dtype == mg.float32
    assert_array_equal(mg.fft.rfftfreq(7, 0.25, dtype=mg.float64).numpy(), np.arange(4) / 7 / 0.25, strict=True)


def test_a_graph_takes_any_length():
    def f(x):
        return mg.grad(lambda x: (mg.fft.irfft(mg.fft.fftshift(mg.fft.rfft(x, 6)) ** 2, x.shape[0]) ** 2).sum())(x)

    mg.Graph.trace(f, Z.real[0, 0], dynamic_axes={"x": [0]}).save(file := io.BytesIO())
    graph = mg.Graph.load(io.BytesIO(file.getvalue()))
    for length in 3, 8:
        x = Z.real.ravel()[:length]
        assert_allclose(*graph.run(x).values(), f(x).numpy())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mg.fft.fft(Z, 0), ValueError, "fft: the length must be at least 1"),
        (lambda: mg.fft.irfft([1j]), ValueError, "irfft: the length must be at least 1"),
        (lambda: mg.fft.rfft2(Z), TypeError, "rfft2 takes real numbers"),
        (lambda: mg.fft.hfft(Z, norm="none"), ValueError, "hfft: norm must be"),
        (lambda: mg.fft.fftn(Z, (2, 2), (0,)), ValueError, "fftn: .* differ in length"),
        (lambda: mg.fft.fft2([1.0]), mg.AxisError, "fft2: axis -2"),
        (lambda: mg.fft.fftfreq(2.5), TypeError, "fftfreq: n must be an integer"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
