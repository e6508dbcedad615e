"""Tensors are values: a write changes the tensor written to and nothing else, and is never lost."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg

WRITES = {
    "element": lambda a, b: a.__setitem__(1, b[2]),
    "number": lambda a, b: a.__setitem__(slice(2), 0.5),
    "slice": lambda a, b: a.__setitem__(slice(1, None), b[:-1]),
    "repeats": lambda a, b: a.__setitem__([2, 0, 2], b),
    "all": lambda a, b: a.__setitem__(..., b),
    "add": lambda a, b: a.__iadd__(b),
    "multiply": lambda a, b: a.__imul__(b),
}
READS = {
    "view": lambda a, b: a[::-1],
    "broadcast": lambda a, b: np.broadcast_to(a[1], 3),
    "copy": lambda a, b: a.copy(),
    "product": lambda a, b: a * b,
    "tanh": lambda a, b: np.tanh(a),
    "sum": lambda a, b: a + b,
}
STEPS = st.tuples(st.sampled_from([*WRITES, *READS, "backward", "export"]), st.integers(0, 9), st.integers(0, 9))


@settings(max_examples=300)
@given(st.lists(STEPS, min_size=4, max_size=12))
def test_any_sequence_of_writes_reads_and_backward_passes(steps):
    # The model copies at every step. Its row `i` has a tiny imaginary part in `w[i]`, and so carries that derivative.
    start, tiny = np.array([0.5, -0.75, 1.0]), 1e-30
    w = mg.tensor(start, requires_grad=True)
    tensors, models = [w * 1, mg.tensor(start)], [start + 1j * tiny * np.eye(3), start + np.zeros((3, 3), complex)]
    views, handed_out = set(), []
    for name, i, j in steps:
        i, j = i % len(tensors), j % len(tensors)
        if name in READS:
            views |= {len(tensors)} if name == "view" else set()
            tensors.append(READS[name](tensors[i], tensors[j]))
            models.append(np.array([READS[name](a, b) for a, b in zip(models[i], models[j])]))
            views |= {len(tensors) - 1} if name == "broadcast" else set()
        elif name in WRITES and i in views and name not in ("add", "multiply"):
            with pytest.raises(TypeError, match="copy"):
                WRITES[name](tensors[i], tensors[j])
        elif name in WRITES:
            if i in views:  # a write to it would be lost on its source
                tensors[i] = tensors[i].copy()
                views.remove(i)
            WRITES[name](tensors[i], tensors[j])
            for a, b in zip(models[i], models[j].copy()):
                WRITES[name](a, b)
        elif name == "export":
            handed_out.append((tensors[i].numpy(), tensors[i].tolist()))
        else:
            (grad,) = mg.gradients(tensors[i], w, tensors[j], zeros=True, retain_graph=True)
            assert_allclose(grad.numpy(), models[i].imag / tiny @ models[j][0].real, atol=1e-12)
            handed_out.append((grad.numpy(), grad.tolist()))
    for tensor, model in zip(tensors, models):
        assert_allclose(tensor.numpy(), model[0].real, atol=1e-12)
        (grad,) = mg.gradients(tensor.sum(), w, zeros=True, retain_graph=True)
        assert_allclose(grad.numpy(), model.imag.sum(1) / tiny, atol=1e-12)
    assert [array.tolist() for array, _ in handed_out] == [values for _, values in handed_out]
    assert_array_equal(w.numpy(), start)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0],
        lambda x: x[mg.tensor(0)],
        lambda x: next(iter(x)),
        lambda x: x.detach(),
        lambda x: x.T[1:][0],
        lambda x: x.reshape(-1),
        lambda x: x.diagonal(),
        lambda x: x.real,
    ],
)
def test_a_write_that_would_be_lost_raises(view):
    x = mg.zeros((2, 2))
    with pytest.raises(TypeError, match=r"x\[0, 1\] = v.*\.copy\(\)"):
        view(x)[0] = 1
    view(x).copy()[0] = 1
    assert not x.any()


def test_writes_that_lose_nothing():
    x = mg.arange(4).reshape(2, 2)
    x[0] += 10
    x[1, 1] = 7
    gathered = x[[0]]
    gathered[0] = 0
    assert x.tolist() == [[10, 11], [2, 7]]


def test_a_write_keeps_identity_shape_and_type():
    x = alias = mg.zeros(2)
    x += np.ones(2, "float64")
    x[...] = mg.tensor(3)
    assert x is alias
    assert (x.tolist(), x.dtype) == ([3, 3], np.float32)


def test_a_tensor_as_its_own_index_and_value():
    x = mg.tensor([1, 2, 0])
    x[x] = x
    assert x.tolist() == [0, 1, 2]


def test_a_leaf_is_written_only_without_recording():
    w = mg.ones(2, requires_grad=True)
    loss = (w * w).sum()
    for write in WRITES["number"], WRITES["add"]:
        with pytest.raises(RuntimeError, match="no_grad"):
            write(w, 1)
    with mg.no_grad():
        w[0] = 5
        w -= 2
    loss.backward()
    assert w.is_leaf
    assert (w.tolist(), w.grad.tolist()) == ([3, -1], [2, 2])


def test_assigning_a_whole_tensor_does_not_merge_the_two():
    w, x = mg.ones(2, requires_grad=True), mg.zeros(2)
    x[...] = w
    assert not x.is_leaf
    assert [grad.tolist() for grad in mg.gradients((2 * x + w).sum(), [x, w])] == [[2, 2], [3, 3]]


def test_gradients_are_values_too():
    a, b, seed = mg.ones(2, requires_grad=True), mg.ones(2, requires_grad=True), mg.ones(2)
    (a + b).backward(seed)
    earlier = b.grad
    a.grad[0] = 5
    b.backward(seed)
    assert [x.tolist() for x in (a.grad, b.grad, earlier, seed)] == [[5, 1], [2, 2], [1, 1], [1, 1]]


def test_an_index_array_can_be_reused():
    x, index = mg.zeros(3, requires_grad=True), np.array([0, 0])
    y = x[index].sum()
    index[:] = 2
    assert mg.gradients(y, x)[0].tolist() == [2, 0, 0]


def test_memory_is_shared_only_on_request():
    array = np.zeros(2)
    assigned = mg.zeros(2, "float64")
    assigned[...] = array
    tensors = [mg.tensor(array), mg.asarray(array), assigned, mg.asarray(array, copy=False)]
    array[0] = 1
    assert [x[0].item() for x in tensors] == [0, 0, 0, 1]
    with pytest.raises(ValueError, match="read-only"):
        tensors[0].numpy()[0] = 1


def test_slices_transposes_and_broadcasts_copy_nothing():
    x = mg.zeros((3, 4))
    for view in x[1:, ::2], x.T, mg.broadcast_to(x, (2, 3, 4)), x.reshape(-1), x.detach():
        assert np.shares_memory(view.numpy(), x.numpy())
