"""The tape: `backward`, `gradients`, hooks and grad modes."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import minigrad as mg


@pytest.fixture
def x():
    return mg.tensor([1.0, 2.0], requires_grad=True)


def listed(grads):
    return [None if grad is None else grad.tolist() for grad in grads]


def test_backward_adds_into_leaves_alone(x):
    y = x * x
    y.sum().backward()
    (3 * x).backward([1, 10])
    assert listed([x.grad, y.grad]) == [[5, 34], None]
    assert not x.grad.requires_grad


def test_the_tape_is_freed_unless_retained(x):
    y = mg.exp(x - x.detach()).sum()
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    assert x.grad.tolist() == [2, 2]


def test_backward_releases_saved_values(x):
    y = mg.exp(x)
    saved, loss = weakref.ref(y.numpy().base), y.sum()
    del y
    assert saved() is not None
    loss.backward()
    assert saved() is None


def test_a_dropped_graph_is_freed_without_the_cycle_collector(x):
    gc.disable()
    try:
        y = mg.exp(x)
        y.retain_grad()
        y.register_hook(lambda grad: grad)
        references = [weakref.ref(y), weakref.ref(y.numpy().base)]
        (grad,) = mg.gradients((y[::-1] * y).sum(), x, create_graph=True)
        del y, grad
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_create_graph_to_any_order(x):
    (x**4).sum().backward(create_graph=True)
    (second,) = mg.gradients(x.grad.sum(), x, create_graph=True)
    assert listed([x.grad, second, *mg.gradients(second.sum(), x)]) == [[4, 32], [12, 48], [24, 48]]


def test_a_second_derivative_where_the_first_vanishes(x):
    (first,) = mg.gradients(((x * x - 1) ** 2).sum(), x, create_graph=True)
    assert listed([first, *mg.gradients(first.sum(), x)]) == [[0, 24], [8, 44]]


def test_gradients_of_intermediates_and_several_outputs(x):
    y = 2 * x
    z = y * y
    grads = mg.gradients([z, y.sum()], iter([z, y, x]), [mg.tensor([1.0, 10.0]), None])
    assert listed(grads) == [[1, 10], [5, 81], [10, 162]]
    assert x.grad is None


def test_gradients_frees_only_what_it_passes_through(x):
    y = x * x
    mg.gradients((y * y).sum(), y)
    assert listed(mg.gradients(y.sum(), x)) == [[2, 4]]


def test_null_gradients(x):
    k, other = mg.tensor(1), mg.tensor([3.0, 4.0], requires_grad=True)
    y = other[mg.topk(x, k).indices].sum()
    assert listed(mg.gradients(y, [x, k, other], retain_graph=True)) == [None, None, [0, 1]]
    assert listed(mg.gradients(y, [x, k], zeros=True)) == [[0, 0], None]
    assert listed(mg.gradients(mg.sign(x).sum(), x)) == [[0, 0]]


def test_backward_without_a_leaf_warns(x):
    with pytest.warns(UserWarning, match="no leaf") as caught:
        (x.argmax() * 2.0).backward()
    assert (x.grad, caught[0].filename) == (None, __file__)


def test_a_frozen_leaf_gets_no_gradient(x):
    y = (x * x).sum()
    x.requires_grad = False
    y.backward()
    assert x.grad is None


def test_retain_grad_follows_a_write(x):
    y = 2 * x
    y.retain_grad()
    y[0] = 3
    (y * y).sum().backward()
    assert listed([y.grad, x.grad]) == [[6, 8], [0, 16]]


@pytest.mark.parametrize("create_graph", [False, True])
def test_hooks_see_the_whole_gradient_in_order(x, create_graph):
    seen, y = [], 2 * x
    y.register_hook(lambda grad: grad * 10)
    y.register_hook(lambda grad: seen.append(grad.tolist()))
    y.register_hook(lambda grad: grad * 0).remove()
    x.register_hook(lambda grad: grad + 1)
    (y.sum() + y[0]).backward(create_graph=create_graph)
    assert (seen, x.grad.tolist()) == ([[20, 10]], [41, 21])


def test_a_hook_that_writes_reaches_only_its_own_gradient(x):
    other = mg.ones(2, requires_grad=True)
    x.register_hook(lambda grad: grad.__setitem__(0, 7))
    (x + other).sum().backward()
    assert listed([x.grad, other.grad]) == [[7, 1], [1, 1]]


def test_a_failed_backward_changes_nothing(x):
    x.register_hook(lambda grad: grad.sum())
    other = mg.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match=r"hook.*\(2,\), not \(\)"):
        (x * other).sum().backward()
    assert (x.grad, other.grad, mg.is_grad_enabled()) == (None, None, True)


def test_grad_modes_nest_and_survive_errors(x):
    with mg.no_grad():
        with mg.enable_grad():
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
    with pytest.raises(ZeroDivisionError):
        mg.no_grad()(lambda: 1 / 0)()
    assert (x * 2).requires_grad
    assert not mg.no_grad()(lambda: x * 2)().requires_grad


def test_no_grad_holds_in_a_generator_only_while_it_runs():
    @mg.no_grad()
    def modes():
        sent = yield mg.is_grad_enabled()
        try:
            yield sent, mg.is_grad_enabled()
        except KeyError:
            yield mg.is_grad_enabled()

    generator = modes()
    assert (next(generator), mg.is_grad_enabled()) == (False, True)
    assert (generator.send(5), generator.throw(KeyError()), mg.is_grad_enabled()) == ((5, False), False, True)


def test_no_grad_is_local_to_a_thread(x):
    with ThreadPoolExecutor(1) as pool, mg.no_grad():
        assert pool.submit(lambda: x * 2).result().requires_grad


def test_no_grad_is_local_to_a_task(x):
    async def compute():
        await asyncio.sleep(0)
        return (x * 2).requires_grad

    async def both():
        return await asyncio.gather(mg.no_grad()(compute)(), compute())

    assert asyncio.run(both()) == [False, True]


def test_an_input_given_twice_gets_two_gradients():
    x = mg.ones(2, requires_grad=True)
    first, second = mg.gradients(x.sum(), [x, x])
    first += 1
    assert second.tolist() == [1, 1]


@contextmanager
def evaluating():
    with mg.no_grad():
        yield


@pytest.mark.parametrize("block", [mg.no_grad, evaluating])
@pytest.mark.parametrize("jit", [lambda f: f, mg.jit])
def test_a_generator_that_is_paused_inside_a_block_leaves_its_caller_recording(x, block, jit):
    double = jit(lambda x: 2 * x)

    def results():
        with block(), mg.autocast():
            for _ in range(2):
                with mg.enable_grad():
                    inner = double(x)
                yield double(x).requires_grad, inner.requires_grad, (x @ x).dtype

    generator = results()
    for inside in generator:
        assert inside == (False, True, mg.bfloat16)
        assert double(x).requires_grad and (x @ x).dtype == x.dtype
    next(generator := results())
    with block():
        generator.close()
        assert not mg.is_grad_enabled()
    assert mg.is_grad_enabled()


def test_an_asynchronous_generator_likewise():
    async def modes():
        with mg.no_grad():
            await asyncio.sleep(0)
            yield mg.is_grad_enabled() or await asyncio.to_thread(mg.is_grad_enabled)

    async def both():
        return [(inside, mg.is_grad_enabled()) async for inside in modes()]

    assert asyncio.run(both()) == [(False, True)]


def test_a_block_that_a_generator_expression_puts_on_an_exit_stack_holds():
    with ExitStack() as stack:
        tuple(stack.enter_context(block) for block in [mg.no_grad()])
        assert not mg.is_grad_enabled()
    assert mg.is_grad_enabled()
