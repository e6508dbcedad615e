"""`einsum` and the other contractions, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import minigrad as mg
from minigrad.ops.linalg.product import Matmul


@st.composite
def problems(draw):
    """Any equation, with operands of small whole numbers, whose sums are exact."""
    sizes = {letter: draw(st.sampled_from([2, 3, 1, 2, 3, 0])) for letter in "abcZ"}
    hidden = draw(st.lists(st.integers(1, 3), max_size=2))
    rng, terms, operands = np.random.default_rng(draw(st.integers(0, 9))), [], []
    for _ in range(draw(st.integers(1, 4))):
        labels = draw(st.lists(st.sampled_from("abcZ"), max_size=3))
        broadcast = draw(st.sets(st.sampled_from("abcZ"), max_size=1))
        shape = [1 if label in broadcast else sizes[label] for label in labels]
        if draw(st.booleans()):
            place = draw(st.integers(0, len(labels)))
            labels.insert(place, "...")
            shape[place:place] = [draw(st.sampled_from([size, 1])) for size in hidden[draw(st.integers(0, 2)) :]]
        terms.append("".join(labels))
        operands.append(rng.integers(-3, 4, shape))
    equation = ", ".join(terms)
    if draw(st.booleans()):
        kept = [letter for letter in sizes if letter in equation and draw(st.booleans())]
        equation += " -> " + "".join(draw(st.permutations([*kept, "..."])))
    return equation, operands


@settings(max_examples=300, derandomize=True, deadline=None)
@given(problems(), st.sampled_from(["float64", "float32", "int32", "bool", "complex64"]))
def test_any_equation_equals_numpy(problem, dtype):
    equation, operands = problem[0], [x.astype(dtype) for x in problem[1]]
    assert_array_equal(mg.einsum(equation, *operands).numpy(), np.einsum(equation, *operands), strict=True)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(problems())
def test_the_gradient_of_any_equation(problem):
    """The result is linear in each operand, so a slope along a direction is the result with that in its place."""
    equation, operands = problem
    tensors = [mg.tensor(x, "float64", requires_grad=True) for x in operands]
    out, rng = np.einsum(equation, *tensors), np.random.default_rng(0)
    weights = rng.integers(-3, 4, out.shape)
    for place, gradient in enumerate(mg.gradients(out, tensors, [weights])):
        direction = rng.integers(-3, 4, gradient.shape)
        moved = np.einsum(equation, *operands[:place], direction, *operands[place + 1 :])
        assert np.sum(gradient.numpy() * direction) == np.sum(moved * weights)


@pytest.mark.parametrize("output", [[], [[30, ..., 2]], [[...]]])
def test_sublists(output):
    a, b = np.arange(24).reshape(2, 3, 4), np.arange(20).reshape(4, 5)
    expected = np.einsum(a, [..., 30, 1], b, [1, 2], *output)
    assert_array_equal(np.einsum(mg.tensor(a), [..., 30, 1], b, [1, 2], *output).numpy(), expected, strict=True)


def test_a_chain_is_multiplied_from_its_cheap_end(monkeypatch):
    shapes, forward = [], Matmul.forward
    monkeypatch.setattr(Matmul, "forward", lambda op, a, b: shapes.append(len(a) * b.shape[1]) or forward(op, a, b))
    square = mg.ones((8, 8))
    assert mg.einsum("ij,jk,kl,l", square, square, square, mg.ones(8)).tolist() == [512] * 8
    assert shapes == [8, 8, 8]


def test_half_precision_is_carried_in_float32():
    x = mg.full(300, 1, "float16")
    out = mg.einsum("i,i,j,->", x, x, x, 2**-10)
    assert (out.dtype, out.item()) == (np.float16, np.float16(90000 / 1024))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij", "for 1 operands, but got 2"),
        ("i,jk", r"'i' do not fit an operand of shape \(2, 3\)"),
        ("ijk...,jk", "do not fit"),
        ("i1,jk", "must be letters"),
        ("...i...,jk", "at most one"),
        ("ij,jk->ii", "'i' in the result"),
        ("ij,jk->x", "'x' in the result"),
        ("...j,jk->k", "needs a '...'"),
        ("ij,kj", "'j' has the sizes 3 and 4"),
        ("ii,jk", "'i' of the operand"),
    ],
)
def test_bad_equations(equation, message):
    operands = np.ones((2, 3)), np.ones((3, 4))
    with pytest.raises(ValueError):
        np.einsum(equation, *operands)
    with pytest.raises(ValueError, match="einsum: .*" + message):
        mg.einsum(equation, *operands)


@pytest.mark.parametrize("axes", [1, 3, -1, ([0, 1], [0]), ([0, 0], [0, 0]), (0, 0, 0)])
def test_bad_axes_of_tensordot(axes):
    with pytest.raises(ValueError, match="tensordot: "):
        mg.tensordot(mg.ones((2, 3)), mg.ones((2, 3)), axes)


def test_vecdot_conjugates_and_does_not_broadcast_its_vectors():
    assert np.vecdot(mg.tensor([1j, 2]), mg.tensor([1j, 3])).item() == 7
    with pytest.raises(ValueError, match="vecdot: the vectors have 1 and 3"):
        np.vecdot(mg.ones(1), mg.ones(3))
