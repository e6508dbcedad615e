"""A write that in NumPy or PyTorch would have reached its source arrives, or raises by the source's next use."""

import copy
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn

LOST = "in NumPy or PyTorch it would have"
both_ways = pytest.mark.parametrize("jit", [lambda f: f, mg.jit(strict=True)], ids=["eager", "jit"])

VIEWS = {
    "row": lambda x: x[0],
    "last": lambda x: x[..., -1:],
    "reversed": lambda x: x[::-1],
    "all": lambda x: x[:],
    "transposed": lambda x: x.T,
    "flat": lambda x: x.reshape(-1),
    "wider": lambda x: x[None],
    "copy": lambda x: x.copy(),
    "picked": lambda x: x[[0]],
}
STEPS = st.tuples(
    st.sampled_from([*VIEWS, "add", "assign", "add to row", "add and put back", "use"]), st.integers(0, 9)
)


def apply(name, x):
    if name == "add":
        x += 1
    elif name == "assign":
        x[0] = 7
    elif name == "add to row":
        x[0] += 2
    elif name == "add and put back":
        part = x[:1]
        part *= 3
        x[:1] = part
    return (x * 1).tolist() if name == "use" else None


@settings(max_examples=600)
@given(st.lists(STEPS, max_size=10))
def test_random_programs_end_with_the_values_of_numpy_or_with_the_error(steps):
    arrays = [np.arange(12.0).reshape(2, 3, 2)]
    tensors, parents, outdated, has_lost_a_write = [mg.tensor(arrays[0])], [None], set(), False

    def sources(i):
        return [] if parents[i] is None else [parents[i], *sources(parents[i])]

    def root(i):
        return [i, *sources(i)][-1]

    try:
        for name, i in steps:
            if (i := i % len(arrays)) in outdated:
                continue
            if name not in VIEWS:
                if name != "use":
                    has_lost_a_write |= parents[i] is not None
                    outdated |= {j for j in range(len(arrays)) if root(j) == root(i)} - {i, *sources(i)}
                assert apply(name, tensors[i]) == apply(name, arrays[i])
            elif (array := VIEWS[name](arrays[i])).ndim:
                tensors.append(VIEWS[name](tensors[i]))
                parents.append(i if np.shares_memory(array, arrays[i]) else None)
                arrays.append(array)
        for i in set(range(len(arrays))) - outdated:
            assert_array_equal(tensors[i].numpy(), arrays[i])
    except TypeError as error:
        assert has_lost_a_write and ".copy()" in str(error)
    else:
        assert not has_lost_a_write


def normalize_rows(x):
    for row in x:
        row /= row.sum()


def halve_detached(x):
    t = x.detach()
    t *= 0.5


def put_back_elsewhere(x):
    row = x[0]
    row += 1
    x[1] = row


def add_through_two_views(x):
    part = x.T[1:]
    part += 1


WRITES = {
    "x[0] /= value": normalize_rows,
    "x *= value": halve_detached,
    "x[:, :1] = value": lambda x: F.relu(x[:, :1], inplace=True),
    "x[0] += value": put_back_elsewhere,
    "x += value": add_through_two_views,
    "x[i] -= value": lambda x: x[mg.tensor(1)].__isub__(1),
    "x[0, 0, ...] -= value": lambda x: x[0, 0, ...].__isub__(1),
}


@both_ways
@pytest.mark.parametrize("used_inside", [False, True])
@pytest.mark.parametrize("instead", WRITES)
def test_the_error_comes_once_and_gives_the_line_to_write(jit, used_inside, instead):
    @jit
    def f(x):
        WRITES[instead](x)
        return x.sum() if used_inside else None

    for _ in range(3):
        x = mg.tensor([[-1.0, 2.0], [3.0, 4.0]])
        with pytest.raises(TypeError, match=rf"test_lost_writes.py:\d+ .*{LOST}") as caught:
            f(x)
            x.sum()
        assert f"`{instead}`" in str(caught.value)
        assert x.tolist() == [[-1, 2], [3, 4]]


@pytest.mark.parametrize(
    "use",
    [
        lambda m: repr(m.weight),
        lambda m: m.weight.numpy(),
        lambda m: m.weight[1],
        lambda m: list(m.weight),
        lambda m: mg.tensor(m.weight),
        lambda m: m(mg.ones(2)),
        lambda m: m.state_dict(),
        lambda m: mg.vmap(lambda w: w.sum())(m.weight),
        lambda m: m.compiled(np.ones(2, "float32")),
        lambda m: mg.jit(m)(np.ones(2, "float32")),
        lambda m: mg.ones((2, 2), requires_grad=True).backward(m.weight),
        lambda m: pickle.dumps(m.weight),
        lambda m: copy.deepcopy(m.weight),
        lambda m: m.adam.step(),
        lambda m: mg.optim.SGD(m.parameters(), lr=0.1).step(),
    ],
)
def test_any_use_raises(use):
    m = nn.Linear(2, 2)
    m.compiled, m.adam = mg.jit(lambda x: m(x)), mg.optim.Adam(m.parameters())
    m.compiled(np.ones(2, "float32")).sum().backward()
    m.adam.step()
    halve_detached(m.weight)
    with pytest.raises(TypeError, match=r"`with mg.no_grad\(\): x \*= value`"):
        use(m)
    use(m)


@pytest.mark.parametrize("kind", [mg.optim.Adam, mg.optim.SGD, mg.optim.LBFGS])
def test_an_optimizer_neither_misses_a_write_to_a_gradient_nor_loses_its_own(kind):
    start = mg.ones(2)
    w = start.detach().requires_grad_()
    w.grad, optimizer = mg.ones(2), kind([w], lr=0.1)
    optimizer.step(lambda: 1.0)
    with pytest.raises(TypeError, match=LOST):
        start.tolist()
    halve_detached(w.grad)
    with pytest.raises(TypeError, match=LOST):
        optimizer.step(lambda: 1.0)


def writes_that_lose_nothing(x, i):
    x[0] += 1
    x[i] *= 2
    x[1:, ::2] -= 1
    first, last = x[0], x[-1]
    first += 1
    last *= 2
    x[2] = last
    x[-3, 0:] = first
    for number, row in enumerate(x):
        row += number
        x[number] = row
    flat = x.reshape(-1)
    flat += 1
    x[...] = flat.reshape(x.shape)
    total, other, strided = x[0, 0], x[i, i], x.T.reshape(-1)
    total += 5
    other += 5
    strided += 1
    taken = np.take(x, 0, 0)
    taken += 1
    unused = x * 2
    for row in unused:
        row += 1
    return total, other, strided, row


@both_ways
@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_writes_that_lose_nothing(jit, index_type):
    array, f = np.arange(9.0).reshape(3, 3), jit(writes_that_lose_nothing)
    x = mg.tensor(array)
    for i in (1, 2, 0):
        for ours, theirs in zip(f(x, mg.tensor(i, index_type)), writes_that_lose_nothing(array, i), strict=True):
            assert_array_equal(ours.numpy(), theirs)
        assert_array_equal(x.numpy(), array)


def test_a_slice_keeps_its_value_when_its_source_is_written():
    x = mg.zeros(2)
    old = x[:]
    x += 1
    assert (old.tolist(), x.tolist()) == ([0, 0], [1, 1])


def test_a_chained_write_raises_just_once():
    x = mg.zeros((2, 3))
    with pytest.raises(TypeError, match="write to that one directly"):
        x[0][1:] += 1
    assert not x.any()


def test_iteration_does_not_hand_out_a_row_that_has_missed_a_write():
    x = mg.ones((3, 2))
    last = x[-1]
    with pytest.raises(TypeError, match=LOST):
        for row in x:
            last += row


def test_a_compiled_function_follows_the_views_that_it_takes_and_gives():
    bump, head = mg.jit(lambda x: x.__iadd__(1), strict=True), mg.jit(lambda x: x[:1], strict=True)
    for _ in range(2):
        bump(mg.zeros(2)), head(mg.zeros(2))
    for write in (lambda x: bump(x[0]), lambda x: head(x[0]).__iadd__(1)):
        write(x := mg.zeros((2, 2)))
        with pytest.raises(TypeError, match=r"`x\[0\] \+= value`"):
            x.tolist()
    with pytest.raises(TypeError, match="snapshot"):
        bump(nn.Linear(2, 2).state_dict()["bias"])


def test_a_view_as_state_compiles_once_its_write_is_on_record():
    start = mg.zeros(2)
    w = start.detach()
    step = mg.jit(lambda: w.__iadd__(1), strict=True)
    assert [step().tolist() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]
    assert "runs as" in step.explain()
    with pytest.raises(TypeError, match=LOST):
        start.tolist()


def test_under_jit_a_write_to_a_row_of_an_array_arrives():
    array = np.ones((2, 2))
    with warnings.catch_warnings(action="ignore", category=mg.JitWarning):
        mg.jit(normalize_rows)(array)
    assert_array_equal(array, 0.5)


@both_ways
@pytest.mark.parametrize("write", [lambda x: x.__iadd__(1), lambda x: x.__setitem__(0, 1), normalize_rows])
def test_a_write_to_shared_memory_raises_at_once(jit, write):
    write, array = jit(write), np.ones((2, 2), "float32")
    write(mg.ones((2, 2)))
    x = mg.asarray(array, copy=False)
    with pytest.raises(TypeError, match="write to the array"):
        write(x)
    array[0] = 3
    assert x.tolist() == [[3, 3], [1, 1]]


def test_memory_that_nobody_else_has_can_be_written():
    x = mg.asarray(np.ones((2, 2)), copy=False)
    x[0] += 1
    assert x.tolist() == [[2, 2], [1, 1]]


def test_converting_a_module_is_no_write():
    table, module = mg.ones(4), nn.Module()
    module.register_buffer("square", table.reshape(2, 2))
    module.astype(mg.float64)
    assert (table.sum().item(), module.square.dtype) == (4, mg.float64)


def test_dlpack_does_not_swallow_the_error_by_trying_again():
    halve_detached(x := mg.ones(2))
    with pytest.raises(TypeError, match=LOST):
        np.from_dlpack(x)
    assert np.from_dlpack(x).tolist() == [1, 1]


def test_a_write_to_a_row_of_a_state_dict_is_missed_by_the_model():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="would not reach"):
        model.state_dict()["weight"][0][:] = 0
    normalize_rows(model.state_dict()["weight"])
    with pytest.raises(TypeError, match=LOST):
        model(mg.ones(2))
