"""The stand-in for a GPU array is as strict as it claims, and minigrad is right on it where CuPy is lax."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stand_in import StandIn

import minigrad as mg
import minigrad.nn.functional as F
from benchmarks.steps import Training
from benchmarks.workloads import WORKLOADS
from minigrad import nn, optim
from minigrad.compiler.cuda.program import CudaProgram

pytestmark = pytest.mark.usefixtures("stand_in_cupy")


def placed(data, **options):
    return mg.tensor(StandIn(data), **options)


REFUSED = {
    "conversion": np.asarray,
    "conversion inside a list": lambda x: np.array([x, x]),
    "a host operand": lambda x: x + np.ones(3),
    "a host operand on the left": lambda x: np.ones(3) * x,
    "a 0-d host operand": lambda x: x * np.array(2.0),
    "a list operand": lambda x: np.add(x, [1, 2, 3]),
    "a host argument": lambda x: np.where(np.ones(3, bool), x, x),
    "a host part": lambda x: np.concatenate([x, np.ones(3)]),
    "a host argument of a method": lambda x: x.dot(np.ones(3)),
    "host values": lambda x: x.__setitem__(slice(None), np.ones(3)),
    "a missing function": lambda x: np.insert(x, 0, 1.0),
    "a missing ufunc": np.spacing,
    "a missing reduction": np.maximum.reduce,
    "a missing scan": np.logaddexp.accumulate,
    "a tuple as the index of a ufunc": lambda x: np.add.at(x, (np.array([0], like=x),), 1.0),
    "a missing keyword of a ufunc": lambda x: np.add(x, 1, order="C"),
    "a missing keyword of a function": lambda x: np.sum(x, where=x > 0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_stand_in_refuses(name):
    REFUSED[name](np.arange(3.0))
    with pytest.raises((TypeError, NotImplementedError)):
        REFUSED[name](StandIn(np.arange(3.0)))


def test_the_stand_in_differs_as_cupy_does():
    x = np.arange(3.0, like=StandIn(0))
    assert {type(x), type(x.sum()), type(x[0]), type(np.count_nonzero(x))} == {StandIn}
    assert not hasattr(x.flags, "writeable")
    assert x[[1, 3]].tolist() == np.take_along_axis(x, StandIn([1, 3]), 0).tolist() == [1, 0]
    x[[1, 1, 5]] = StandIn([7.0, 8.0, 9.0])
    assert x.tolist() == [0, 7, 9]
    assert np.zeros_like(x, shape=()).shape == (3,)
    np.maximum.at(x, StandIn([0, 1]), StandIn([0.1, np.nan]))
    assert x.tolist() == [np.float32(0.1), 7, 9]


@pytest.mark.parametrize("wrong", [3, -4])
def test_indices_out_of_range_raise(wrong):
    x, index = placed(np.zeros((5, 3))), placed([0, wrong])
    for attempt in (
        lambda: x[:, index],
        lambda: x[None, ..., [0, wrong]],
        lambda: x[[4, 4], index],
        lambda: x.__setitem__((0, index), 1.0),
        lambda: mg.take(x, index, 1),
        lambda: mg.take_along_axis(x, index[None], 1),
        lambda: F.cross_entropy(x[:2], index),
        lambda: F.cross_entropy(x[:2], [0, wrong], reduction="none"),
    ):
        with pytest.raises(IndexError, match=f"{wrong} is out of range"):
            attempt()
    assert x[[-5, 4], [-3, 2]].shape == (2,)


BRANCHES = {
    "a long sum": lambda x: x.sum(0),
    "a scan of wide rows": lambda x: mg.cumsum(x, 0, exclusive=True),
    "ties at the cut": lambda x: mg.topk(x, 5).values,
    "the best of long rows": lambda x: mg.topk(x.ravel() + np.arange(x.size) / x.size, 5).values,
    "a large triangle": lambda x: mg.linalg.solve_triangular(x[:40, :40] + 100 * np.eye(40), x[:40, 0]),
    "a singular matrix": lambda x: mg.linalg.det(x[:3, :3] * [1, 1, 0]),
    "a number among the parts": lambda x: mg.stack([x[0, 0], 2.0]),
    "many repeats": lambda x: x[0][np.arange(1000) % 7],
    "a large broadcast": lambda x: mg.exp(mg.broadcast_to(x[0], x.shape)).astype("float64"),
    "a whole index": lambda x: x[[0, 0, 1], [2, 2, 3]],
}


@pytest.mark.parametrize("name", BRANCHES)
def test_branches_that_the_table_is_too_small_for(name):
    data = np.random.default_rng(0).integers(0, 5, (200, 130)).astype(np.float32)
    outcomes = []
    for x in placed(data, requires_grad=True), mg.tensor(data, requires_grad=True):
        y = BRANCHES[name](x)
        outcomes.append((y, *mg.gradients(y.sum(), x)))
    for ours, expected in zip(*outcomes):
        assert type(ours._data) is StandIn
        assert_allclose(ours.numpy(), expected.numpy(), rtol=1e-6, strict=True)


def test_the_last_write_wins():
    x = placed(np.zeros(3))
    x[[0, 2, -3, 2, 0]] = np.arange(5.0)
    assert x.tolist() == [4, 0, 3]


def test_constants_follow_a_tensor_but_tensors_do_not():
    x = placed([1.0, 2.0], requires_grad=True)
    (np.array([3.0, 4.0]) * x).backward([1.0, 10.0])
    assert type(x.grad._data) is StandIn
    assert x.grad.tolist() == [3, 40]
    with mg.no_grad():
        x[...] = np.array([5.0, 6.0])
    assert type(x._data) is StandIn
    with pytest.raises(ValueError, match="add: the tensors are on different devices"):
        x + mg.ones(2)


def test_a_tensor_comes_to_the_host_when_asked():
    x = placed([1.0, 2.0])
    assert_array_equal(x.numpy(), np.array([1.0, 2.0]), strict=True)
    assert repr(x) == "Tensor([1., 2.], dtype=float64, device='cuda:0')"
    assert x.sum().item() == 3


def test_a_users_op_runs_there_and_cannot_change_its_input():
    class Triple(mg.Op):
        def forward(self, x):
            x *= 3
            return x

        def backward(self, grad, out, x):
            return 3 * grad

    x = placed([1.0, 2.0], requires_grad=True)
    y = Triple()(x)
    y.sum().backward()
    assert type(y._data) is type(x.grad._data) is StandIn
    assert (x.tolist(), y.tolist(), x.grad.tolist()) == ([1, 2], [3, 6], [3, 3])


def test_a_capture_computes_nothing_until_it_is_launched_and_refuses_what_cupy_does():
    cuda = sys.modules["cupy"].cuda
    x, stream = StandIn(np.ones((2, 2))), cuda.Stream()
    with cuda.using_allocator(object()), stream:
        stream.begin_capture()
        y = (x + 1).T.sum(0)
        x *= 2
        for refused in lambda: x @ x, lambda: bool(x[0, 0]), lambda: x[x > 0], lambda: np.asarray([1], like=x):
            with pytest.raises(RuntimeError, match="capturing"):
                refused()
        graph = stream.end_capture()
    assert y.tolist() == [113, 113]
    graph.launch(), graph.launch()
    assert (y.tolist(), x[0].tolist()) == ([6, 6], [4, 4])


def test_a_step_without_matrix_products_is_one_launch_and_one_wait(stand_in_cupy):
    table = nn.Embedding(5, 3, device="cuda")
    optimizer, tokens = optim.Adam(table.parameters(), 0.1), mg.arange(3, device="cuda")

    @mg.jit(strict=True)
    def step(tokens):
        optimizer.zero_grad()
        F.cross_entropy(F.dropout(table(tokens), 0.1), tokens).backward()
        optimizer.step()

    step(tokens), step(tokens)
    stand_in_cupy.launches = stand_in_cupy.waits = 0
    step(tokens)
    assert (stand_in_cupy.launches, stand_in_cupy.waits) == (1, 1)
    assert ": 1 CUDA graph of" in step.explain()


def test_explain_names_what_is_not_captured():
    step = mg.jit(lambda x: mg.sort(mg.exp(x) @ x).values + 1)
    step(mg.ones((2, 2), device="cuda"))
    assert "not captured: 1 matmul, 1 argsort" in step.explain()


def test_if_capturing_fails_the_ops_run_one_by_one(monkeypatch):
    def run_out(*args):
        raise MemoryError("no room")

    monkeypatch.setattr(CudaProgram, "_record", run_out)
    step = mg.jit(lambda x: 2 * x, strict=True)
    assert [step(mg.full(1, n, device="cuda")).item() for n in range(3)] == [0, 2, 4]
    assert "1 ops on cuda:0, one by one: MemoryError: no room" in step.explain()


def test_jit_does_not_trust_a_bare_cupy_array():
    array = StandIn([1.0])
    f = mg.jit(lambda x: x + array, strict=True)
    assert f(mg.ones(1, device="cuda")).item() == 2
    array[0] = 5
    assert f(mg.ones(1, device="cuda")).item() == 6


def test_an_overflow_is_found_on_any_gpu():
    assert mg.check_non_finite([mg.ones(2, device="cuda:0"), mg.full(2, np.inf, device="cuda:1")]).item()


@pytest.mark.parametrize("wrapper", [lambda step: step, mg.jit(strict=True)], ids=["eager", "jit"])
def test_a_model_across_two_gpus(wrapper):
    def trained(first, second):
        mg.random.seed(0)
        a, b, x = nn.Linear(3, 4, device=first), nn.Linear(2, 1, device=second), mg.ones((5, 3), device=first)
        optimizer = optim.Adam([*a.parameters(), *b.parameters()], 0.1)

        @wrapper
        def step():
            optimizer.zero_grad()
            h = mg.tanh(a(x))
            (b(h[:, ::2].to(second)).sum() + (h * h)[[0, 0]].sum().to(second)).backward()
            nn.utils.clip_grad_norm_([*a.parameters(), *b.parameters()], 0.5)
            optimizer.step()

        for _ in range(4):
            step()
        return np.concatenate([a.weight.numpy().ravel(), b.weight.numpy().ravel()])

    for devices in ("cuda:0", "cuda:1"), ("cuda:1", "cpu"):
        assert_allclose(trained(*devices), trained("cpu", "cpu"), rtol=1e-4)
    with pytest.raises(ValueError, match="cuda:0 and cuda:1"):
        mg.ones(2, device="cuda") + mg.ones((), device="cuda:1")


def test_without_a_gpu_the_error_says_what_to_install(stand_in_cupy, monkeypatch):
    with pytest.raises(RuntimeError, match="CuPy finds 2 GPUs"):
        mg.ones(1, device="cuda:2")
    with pytest.raises(ValueError, match="a device is 'cpu', 'cuda'"):
        mg.ones(1, device="gpu")
    stand_in_cupy.gpus = 0
    for module in sys.modules["cupy"], None:
        monkeypatch.setitem(sys.modules, "cupy", module)
        assert mg.ones(1, device="auto").device == "cpu"
        with pytest.raises(RuntimeError, match=r"pip install 'cupy-cuda12x\[ctk\]>=14'"):
            nn.Linear(1, 1).to("cuda")


@pytest.mark.parametrize("contender", ["mg.eager", "mg.jit"])
def test_the_benchmark_trains_there_and_waits(contender, stand_in_cupy):
    ours, expected = Training(WORKLOADS["mlp-tiny"]), Training(WORKLOADS["mlp-tiny"])
    losses = ours.begin(contender, "cuda") + ours.losses(2)
    assert_allclose(losses, expected.begin("mg.eager") + expected.losses(len(losses) - 1), rtol=1e-4)
    waits = stand_in_cupy.waits
    ours.trainer.finish()
    assert stand_in_cupy.waits == waits + 1
