"""Making tensors, their types, and their dealings with Python and NumPy."""

import copy
import pickle

import numpy as np
import pytest

import minigrad as mg


def of(dtype):
    return mg.ones(2, dtype)


@pytest.mark.parametrize(
    ("data", "dtype", "values"),
    [
        (1.5, "float32", 1.5),
        (True, "bool", True),
        ([[1, 2]], "int64", [[1, 2]]),
        ((1, 2.5), "float32", [1, 2.5]),
        ([1j], "complex64", [1j]),
        ([], "float32", []),
        (range(2), "int64", [0, 1]),
        (np.float64(2), "float64", 2),
        (np.array([1, 2], ">i2"), "int16", [1, 2]),
        (np.arange(4.0).reshape(2, 2).T[::-1], "float64", [[1, 3], [0, 2]]),
        ([np.ones(1), np.zeros(1)], "float64", [[1], [0]]),
        ([[mg.tensor(1.0), 2], [3, mg.tensor(4)]], "float32", [[1, 2], [3, 4]]),
    ],
)
def test_construction(data, dtype, values):
    for make in mg.Tensor, mg.tensor, mg.asarray:
        assert (make(data).dtype, make(data).tolist()) == (dtype, values)


def test_construction_from_a_memory_map_and_dlpack(tmp_path):
    class Producer:
        __dlpack__, __dlpack_device__ = np.arange(2).__dlpack__, np.arange(2).__dlpack_device__

    mapped = np.memmap(tmp_path / "data", "float32", "w+", shape=2)
    x = mg.tensor(mapped)
    mapped[0] = 1
    assert (type(x.numpy()), x.tolist(), mg.tensor(Producer()).tolist()) == (np.ndarray, [0, 0], [0, 1])


def test_what_keeps_history():
    x = mg.ones(2, requires_grad=True)
    assert mg.asarray(x) is x
    for y in x.copy(), copy.copy(x), mg.asarray(x, "float64"), mg.asarray(x, copy=True), mg.asarray([x[0], x[1]]):
        assert mg.gradients(y.sum(), x)[0].tolist() == [1, 1]
    for y in mg.Tensor(x), x.detach(), mg.Tensor(x, requires_grad=True):
        assert y.is_leaf
        assert mg.gradients(y.sum(), x) == (None,)


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        (lambda: of("float32") / np.sqrt(2), "float32"),
        (lambda: np.float64(2) * of("float32"), "float32"),
        (lambda: of("float32") + np.array(2.0), "float32"),
        (lambda: of("float32") + mg.tensor(2.0, "float64"), "float64"),
        (lambda: of("float32") + np.ones(2), "float64"),
        (lambda: of("float16") * 2.5, "float16"),
        (lambda: of("float16") * of("int64"), "float16"),
        (lambda: of("float16") @ of("float32"), "float32"),
        (lambda: of("int64") * 0.5, "float32"),
        (lambda: of("int64") ** 2.0, "float32"),
        (lambda: of("int8") / of("int8"), "float32"),
        (lambda: of("int8") + np.int64(1), "int8"),
        (lambda: of("int8") + of("uint8"), "int16"),
        (lambda: of("bool") + 1, "int64"),
        (lambda: of("float64") * 1j, "complex128"),
        (lambda: mg.sqrt(of("uint8")), "float32"),
        (lambda: mg.add(1, 2.0), "float32"),
        (lambda: of("int8").sum(), "int64"),
        (lambda: of("uint8").prod(), "uint64"),
        (lambda: of("float16").sum(), "float16"),
        (lambda: mg.concatenate([of("int64"), of("float32")]), "float32"),
        (lambda: mg.clip(of("uint8"), -1, 300), "uint8"),
    ],
)
def test_result_types(expression, dtype):
    assert expression().dtype == dtype


def test_python_floats_meet_float64_unrounded():
    x = mg.tensor([0.1], "float64")
    assert mg.add(x, [0.1]).tolist() == [0.2]
    assert mg.tensor([x, [0.1]]).tolist() == [[0.1], [0.1]]
    assert mg.equal(x, [0.1]).item()


def test_a_gradient_has_the_type_of_its_tensor():
    tensors = [mg.ones(2, dtype, requires_grad=True) for dtype in ("float16", "float32", "float64")]
    (tensors[0] * tensors[1] * tensors[2]).sum().backward()
    assert [x.grad.dtype for x in tensors] == [x.dtype for x in tensors]


def test_python_protocols():
    x = mg.tensor([[1.0, 2.0], [3.0, 4.5]])
    assert (len(x), x.ndim, x.size, x.device, np.shape(x)) == (2, 2, 4, "cpu", (2, 2))
    assert [row.tolist() for row in x] == x.tolist()
    assert (3 in x, 5 in x, bool(x[0, 0]), int(x[1, 1]), float(x[1, 1])) == (True, False, True, 4, 4.5)
    assert "abc"[mg.tensor(1)] == "b"
    assert len({x, x, x.copy()}) == 2
    assert f"{x.requires_grad_().sum():.3f}" == "10.500"


def test_repr():
    assert repr(mg.ones(2, requires_grad=True)) == "Tensor([1., 1.], requires_grad=True)"
    assert repr(mg.eye(2, dtype="int8")) == "Tensor([[1, 0],\n        [0, 1]], dtype=int8)"
    assert repr(mg.zeros((0, 2))) == "Tensor([], shape=(0, 2), dtype=float32)"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_duplicates_are_independent_leaves(duplicate):
    x = mg.tensor([1.0, 2.0], "float64", requires_grad=True)
    x.sum().backward()
    y, same = duplicate([x, x])
    (y * y).sum().backward()
    assert y is same
    assert (y.dtype, y.grad.tolist(), x.grad.tolist()) == (np.float64, [3, 5], [1, 1])


def test_pickles_name_only_public_paths():
    assert b"minigrad." not in pickle.dumps(mg.ones(2, requires_grad=True))
    assert b"minigrad." not in pickle.dumps(mg.Tensor)


def test_numpy_keeps_the_gradient():
    x, array = mg.ones(2, requires_grad=True), np.array([2, 3], "float32")
    (array @ x + np.sum(np.concatenate([array * x, array]), axis=0)).backward()
    assert x.grad.tolist() == [4, 6]


def test_a_gradient_is_never_dropped_silently():
    x = mg.tensor(2.0, requires_grad=True)
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        np.asarray(x)
    with pytest.warns(UserWarning, match=r"\.item\(\)"):
        assert float(x) == 2
    with mg.no_grad():
        assert np.asarray(x) == float(x) == 2


@pytest.mark.parametrize("function", [mg.sort, mg.linalg.svd, mg.linalg.eigh, mg.linalg.qr, mg.linalg.slogdet])
def test_named_results_pickle_under_public_names(function):
    pickled = pickle.dumps(result := function(mg.eye(2)))
    assert type(pickle.loads(pickled)) is type(result)
    assert b"minigrad.ops" not in pickled
