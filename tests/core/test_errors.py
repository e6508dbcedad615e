"""A mistake raises the type that NumPy or Python would, and names what is at fault."""

import numpy as np
import pytest

import minigrad as mg

MISTAKES = [
    (lambda x: mg.tensor([[1], [2, 3]]), ValueError, "ragged"),
    (lambda x: mg.tensor(["a"]), TypeError, "numbers"),
    (lambda x: mg.tensor([1, None]), TypeError, "numbers"),
    (lambda x: mg.tensor([300], "uint8"), OverflowError, "300"),
    (lambda x: mg.tensor(np.ma.array([1])), TypeError, "filled"),
    (lambda x: mg.tensor([1], requires_grad=True), TypeError, "int64"),
    (lambda x: mg.tensor([True], requires_grad=True), TypeError, "bool"),
    (lambda x: mg.asarray([1], copy=False), ValueError, "copy=False"),
    (lambda x: mg.zeros((2, -1)), ValueError, r"zeros.*\(2, -1\)"),
    (lambda x: x.to("tpu"), ValueError, "tpu"),
    # Shapes
    (lambda x: x + mg.ones(2), ValueError, r"add.*\(2, 3\) and \(2,\)"),
    (lambda x: mg.where(x > 0, x, x.T), ValueError, r"where.*\(3, 2\)"),
    (lambda x: x @ x, ValueError, r"matmul.*\(2, 3\) and \(2, 3\)"),
    (lambda x: x @ 2, ValueError, "matmul.*use \\*"),
    (lambda x: x.reshape(4, -1), ValueError, r"reshape.*\(2, 3\).*\(4, -1\)"),
    (lambda x: x.squeeze(0), ValueError, r"squeeze.*\(2, 3\)"),
    (lambda x: mg.broadcast_to(x, (3, 3)), ValueError, r"broadcast_to.*\(2, 3\).*\(3, 3\)"),
    (lambda x: mg.stack([x, x.T]), ValueError, r"stack.*\(2, 3\) and \(3, 2\)"),
    (lambda x: mg.concatenate([x, x.T]), ValueError, r"concatenate.*\(2, 3\) and \(3, 2\)"),
    (lambda x: mg.concatenate([x, x[0]], 1), ValueError, r"concatenate.*\(2, 3\) and \(3,\)"),
    (lambda x: x[:0].max(), ValueError, r"max.*\(0, 3\)"),
    (lambda x: x[:0].argmin(0), ValueError, r"argmin.*\(0, 3\)"),
    (lambda x: x.__iadd__(mg.ones((2, 2, 3))), ValueError, r"\(2, 3\) into \(2, 2, 3\)"),
    (lambda x: x.__setitem__(0, [1, 2]), ValueError, r"\(2,\).*\(3,\)"),
    (lambda x: x.item(), ValueError, r"\(2, 3\)"),
    (lambda x: bool(x), ValueError, r"\.any\(\)"),
    (lambda x: list(x.sum()), TypeError, "0-d"),
    # Axes and options
    (lambda x: x.sum(2), mg.AxisError, "sum: axis 2"),
    (lambda x: x.mean((-1, 1)), mg.AxisError, "mean.*repeated"),
    (lambda x: mg.nanmean(x, 2), mg.AxisError, "nanmean: axis 2"),
    (lambda x: mg.nansum(x, 2), mg.AxisError, "nansum: axis 2"),
    (lambda x: x.cumsum(-3), mg.AxisError, "cumsum: axis -3"),
    (lambda x: x.sort(0.5), TypeError, "sort.*0.5"),
    (lambda x: x.topk(4), ValueError, "k=4.*overflow"),
    (lambda x: x.topk(1.0), TypeError, "topk: k"),
    (lambda x: x.topk(1, overflow="wrap"), ValueError, "'wrap'"),
    # Indices
    (lambda x: x[2], IndexError, r"index 2.*\(2, 3\)"),
    (lambda x: x[:, [0, -4]], IndexError, "index -4"),
    (lambda x: x[np.array([2**64 - 1], "uint64")], IndexError, "out of"),
    (lambda x: x[0, 0, 0], IndexError, "too many"),
    (lambda x: x[..., ...], IndexError, "ellipsis"),
    (lambda x: x[0.5], IndexError, "integers"),
    (lambda x: x["a"], IndexError, "'a'"),
    (lambda x: x[:0.5], TypeError, "0.5"),
    (lambda x: x[[True] * 3], IndexError, r"mask.*\(3,\).*\(2, 3\)"),
    (lambda x: x[[0, 1], [0, 1, 2]], IndexError, r"\(2,\) and \(3,\)"),
    (lambda x: x.__setitem__([0, 2], 5), IndexError, "index 2"),
    (lambda x: x.take([0.5]), IndexError, "take.*float32"),
    (lambda x: mg.take_along_axis(x, [0], 1), ValueError, r"take_along_axis.*\(1,\)"),
    # Types
    (lambda x: x & 1, TypeError, "bitwise_and.*float32.*astype"),
    (lambda x: -(x > 0), TypeError, "negative.*bool"),
    (lambda x: x + "a", TypeError, "str"),
    (lambda x: x.astype(str), TypeError, "numbers"),
    (lambda x: x.astype("int32").__itruediv__(2), TypeError, "float32 in int32"),
    (lambda x: x.astype("uint8") + 300, OverflowError, "300"),
    (lambda x: (x * 1j).sort(), TypeError, "sort.*complex64"),
    (lambda x: (x.requires_grad_() * 1j).sum().backward(), TypeError, "complex"),
    # Other libraries' ways
    (lambda x: np.busday_count(x, x), TypeError, r"busday_count.*\.numpy\(\)"),
    (lambda x: np.ones(3).__iadd__(x[0]), TypeError, "out="),
    (lambda x: x.unsqueeze_(0), AttributeError, r"x = x.unsqueeze"),
    (lambda x: x.mean(0, 1), TypeError, "keepdims by name"),
    (lambda x: mg.zeros((2,), 3), TypeError, "shape as one tuple"),
    (lambda x: mg.scatter_add(x, [0, 1], x, 0), ValueError, r"indices\[:, None\]"),
    (lambda x: mg.random.randn(2), AttributeError, r"normal\(size="),
    # Gradients
    (lambda x: x.requires_grad_().backward(), ValueError, r"\(2, 3\).*\.sum\(\)"),
    (lambda x: x.backward(), ValueError, r"\(2, 3\).*\.sum\(\)"),
    (lambda x: x.requires_grad_().backward(mg.ones(3)), ValueError, r"\(2, 3\), not \(3,\)"),
    (lambda x: (x.requires_grad_() * 2).requires_grad_(False), RuntimeError, "detach"),
    (lambda x: setattr(x, "grad", mg.ones(3)), ValueError, r"\(2, 3\), not \(3,\)"),
    (lambda x: setattr(x, "grad", x.astype("float64")), TypeError, "float32, not float64"),
    (lambda x: x.retain_grad(), RuntimeError, "requires a gradient"),
    (lambda x: mg.gradients(x.sum(), x.numpy()), TypeError, "inputs must be tensors"),
    (lambda x: mg.gradients([x, x], x, [x]), ValueError, "2 outputs but 1"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_mistake(mistake, error, message):
    x = mg.ones((2, 3))
    with pytest.raises(error, match=message):
        mistake(x)
    assert x.tolist() == [[1, 1, 1]] * 2


def test_an_axis_error_is_all_that_callers_catch():
    assert {ValueError, IndexError, AssertionError} <= set(mg.AxisError.__mro__)
