"""Complex gradients beyond the table of ops: transforms, loops, custom ops, optimizers and hard points."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from peers import torch

import minigrad as mg
from minigrad.ops.linalg.solvers import MatrixOp

rng = np.random.default_rng(0)
Z, W, A = (rng.normal(size=shape) + 1j * rng.normal(size=shape) for shape in (3, 3, (3, 3)))


def by_torch(function, z):
    z = torch.tensor(z, requires_grad=True)
    return torch.autograd.grad(function(z), z)[0].resolve_conj().numpy()


def test_the_gradient_holds_the_derivatives_in_both_parts():
    assert mg.grad(lambda z: 2 * z.real + 3 * z.imag)(1j).item() == 2 + 3j
    assert mg.grad(lambda x: mg.exp(1j * x).imag)(0.0).dtype == mg.float32
    assert_allclose(mg.vjp(mg.sin, Z)[1](W)[0].numpy(), W * np.cos(Z).conj())
    assert_allclose(
        mg.jvp(lambda z: mg.sin(z) * z.conj(), (Z,), (W,))[1].numpy(), np.cos(Z) * W * Z.conj() + np.sin(Z) * W.conj()
    )
    assert_allclose(mg.vmap(mg.grad(abs))(Z).numpy(), Z / abs(Z))


def test_jacobians():
    assert_allclose(mg.jacobian(abs)(Z).numpy(), np.diag(Z / abs(Z)))
    assert_allclose(mg.jacobian(lambda x: mg.exp(1j * x))(Z.real).numpy(), np.diag(1j * np.exp(1j * Z.real)))
    with pytest.raises(TypeError, match="two derivatives"):
        mg.jacobian(mg.conj)(Z)


def scanned(z):
    return mg.scan(lambda c, x: (mg.tanh(c * x) + z.conj(), None), z, mg.tensor(A))[0]


def repeated(z):
    def body(state):
        return state[0] + 1, mg.tanh(state[1] * mg.tensor(A)[state[0]]) + z.conj()

    return mg.while_loop(lambda state: state[0] < 3, body, (0, z), max_steps=4)[1]


def branched(z):
    return mg.cond(abs(z).sum() > 0, scanned, mg.sin, z)


def checkpointed(z):
    return mg.checkpoint(scanned, z)


@pytest.mark.parametrize("loop", [scanned, repeated, branched, checkpointed])
@pytest.mark.parametrize("transform", [lambda f: f, mg.jit], ids=["eager", "jit"])
def test_loops(loop, transform):
    def unrolled(z):
        c = z
        for x in torch.tensor(A):
            c = torch.tanh(c * x) + z.conj()
        return abs(c).sum()

    gradient = transform(mg.grad(lambda z: abs(loop(z)).sum()))
    for z in Z, W:
        assert_allclose(gradient(mg.tensor(z)).numpy(), by_torch(unrolled, z))


class Sine(mg.Op):
    is_right: bool

    def forward(self, z):
        return np.sin(z)

    def backward(self, grad, out, z):
        return grad * (np.conj(np.cos(z)) if self.is_right else np.cos(z))


class Wave(mg.Op):
    def forward(self, x):
        return np.exp(1j * x)

    def backward(self, grad, out, x):
        return grad * np.conj(1j * out)


def test_a_custom_rule_conjugates_for_itself():
    mg.testing.check_op(Sine(True), Z)
    mg.testing.check_op(Wave(), Z.real)
    with pytest.raises(mg.GradientError, match="conjugate"):
        mg.gradcheck(Sine(False), Z)


def test_a_rule_that_is_not_known_to_hold_for_complex_numbers_raises():
    class Unchecked(MatrixOp, internal=True):
        compute = staticmethod(abs)

        def backward(self, grad, out, a):
            return grad * np.sign(a)

    with pytest.raises(TypeError, match="unchecked has no gradient for complex128"):
        mg.grad(lambda a: Unchecked()(a).sum())(A)


@pytest.mark.parametrize("name", ["arcsin", "arccos", "arccosh", "arcsinh", "arctanh", "sqrt", "log"])
def test_on_a_branch_cut_the_derivative_is_that_of_the_same_side(name):
    points = np.array([complex(x, y) for x in (2, -2) for y in (0.0, -0.0)])
    points, normals = (points, 1j * np.copysign(1, points.imag))
    if name == "arcsinh":
        points, normals = np.array([complex(z.imag, z.real) for z in points]), normals.imag
    gradient = mg.grad(lambda z: getattr(mg, name)(z).imag.sum())
    assert_allclose(gradient(points).numpy(), gradient(points + 1e-9 * normals).numpy(), atol=1e-7)


def test_sign_and_abs():
    def loss(z, sign):
        return (sign(z) * z[0]).imag.sum() + abs(z).sum()

    z = np.array([*Z, 0])
    assert_allclose(mg.grad(loss)(z, mg.sign).numpy(), by_torch(lambda z: loss(z, torch.sgn), z))
    second = mg.grad(lambda z: mg.grad(lambda z: (abs(z) ** 2).sum())(z).imag.sum())(z).numpy()
    assert_allclose(second, [2j, 2j, 2j, np.nan], atol=1e-12)  # as for real numbers, NaN at a kink and never 0


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a: xp.linalg.cholesky(a),
        lambda xp, a: xp.linalg.eigvalsh(a),
        lambda xp, a: (v := xp.linalg.eigh(a)[1])[:1].conj() * v,
        lambda xp, a: mg.linalg.matrix_function(a / 9, mg.exp) if xp is mg else torch.linalg.matrix_exp(a / 9),
    ],
)
def test_hermitian_matrices(function):
    def loss(xp):
        return lambda a: abs(function(xp, a @ a.conj().T) + xp.asarray(W)).sum()

    assert_allclose(mg.grad(loss(mg))(A).numpy(), by_torch(loss(torch), A), atol=1e-10)


def test_the_determinant_of_a_singular_matrix():
    a = np.array([[1j, 2, 0], [3, 4j, 0], [1, 1, 0]])
    mg.gradcheck(mg.linalg.det, a)


@pytest.mark.parametrize("vectors", [lambda a: mg.linalg.eigh(a)[1], lambda a: mg.linalg.svd(a).U])
def test_a_loss_of_an_arbitrary_phase_raises(vectors):
    with pytest.raises(ValueError, match="phase"):
        mg.grad(lambda a: vectors(a).real.sum())(A)


@pytest.mark.parametrize(
    ("name", "options", "is_jitted"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}, False),
        ("Adam", {"weight_decay": 0.1}, False),
        ("Adam", {}, True),
        ("AdamW", {"amsgrad": True}, False),
        ("Adagrad", {"initial_accumulator_value": 0.5}, False),
        ("Adagrad", {"initial_accumulator_value": 0.5}, True),
        ("RMSprop", {"centered": True, "momentum": 0.5}, False),
        ("LBFGS", {"max_iter": 2}, False),
    ],
)
def test_optimizers_step_as_in_pytorch(name, options, is_jitted):
    def train(xp):
        z, x, a = xp.tensor(Z, requires_grad=True), xp.tensor(W.real, requires_grad=True), xp.tensor(A)
        optimizer = getattr(xp.optim, name)([z, x], lr=0.05, **options)

        def closure():
            optimizer.zero_grad()
            loss = (abs(a @ z - x) ** 2).sum()
            loss.backward()
            xp.nn.utils.clip_grad_norm_([z, x], 5.0)
            return loss

        def step():
            optimizer.step(closure)

        step = mg.jit(step, strict=True) if is_jitted and xp is mg else step
        for _ in range(4):
            step()
        optimizer.load_state_dict(optimizer.state_dict())
        step()
        state = optimizer.state_dict()["state"][0]
        return [z, x, *[state[key] for key in sorted(state) if getattr(state[key], "ndim", 0)]]

    for ours, theirs in zip(train(mg), train(torch), strict=True):
        assert_allclose(ours.tolist(), theirs.tolist(), rtol=1e-6)


@pytest.mark.parametrize("tangent", [1j, np.array(1j), mg.tensor(1j)])
def test_a_real_argument_takes_no_complex_tangent(tangent):
    with pytest.raises(TypeError, match="tangents is complex, but its value is float32"):
        mg.jvp(mg.sin, (2.0,), (tangent,))


@pytest.mark.parametrize("fill", ["uniform_", "normal_"])
def test_both_parts_of_a_weight_are_drawn(fill):
    def moments(xp):
        z = getattr(xp.nn.init, fill)(xp.zeros(20_000, dtype=xp.complex64), 1, 2).numpy()
        return z.mean(), z.real.std(), z.imag.std(), np.corrcoef(z.real, z.imag)[0, 1]

    mg.random.seed(0)
    torch.manual_seed(0)
    assert_allclose(moments(mg), moments(torch), atol=0.06)


@pytest.mark.parametrize(("name", "sizes"), [("Linear", (3, 2)), ("Conv1d", (3, 2, 2))])
def test_complex_layers(name, sizes):
    layer = getattr(mg.nn, name)(*sizes, dtype=mg.complex128)
    twin = getattr(torch.nn, name)(*sizes, dtype=torch.complex128)
    twin.load_state_dict({key: torch.tensor(x.numpy()) for key, x in layer.state_dict().items()})
    assert_allclose(mg.grad(lambda z: abs(layer(z)).sum())(A).numpy(), by_torch(lambda z: abs(twin(z)).sum(), A))


def test_a_tangent_takes_no_conjugate():
    class Sine(mg.Op):
        def forward(self, z):
            return np.sin(z)

        def backward(self, grad, out, z):
            return grad * np.conj(np.cos(z))

        def jvp(self, tangents, out, z):
            return tangents[0] * np.conj(np.cos(z))

    with pytest.raises(mg.GradientError, match=r"The fault is in Sine\.jvp"):
        mg.gradcheck(Sine(), Z)
