"""Thirty wrong gradients from public reports, each re-created in a few lines of PyTorch beside a right twin.

The re-creations are model-written. Each has the mistake that its report describes, in a far smaller op.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Bug(NamedTuple):
    name: str
    report: str
    build: Callable  # from whether to make the mistake to a function of tensors
    inputs: Callable  # gives the tensors, from PyTorch's generator
    order: int  # of the derivative that is wrong
    has_jvp: bool


BUGS = []


def reported(report, inputs, order=1, has_jvp=False):
    def add(build):
        BUGS.append(Bug(build.__name__, f"https://github.com/{report}", build, inputs, order, has_jvp))

    return add


def op(forward, backward, jvp=None, materialize=True):
    """A `Function` from `forward(*inputs)`, `backward(ctx, *grads, *inputs)` and `jvp(*tangents, *inputs)`."""

    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)
            ctx.set_materialize_grads(materialize)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *grads):
            if all(grad is None for grad in grads):
                return (None,) * len(ctx.saved_tensors)
            return backward(ctx, *grads, *ctx.saved_tensors)

    if jvp:
        Op.jvp = staticmethod(lambda ctx, *tangents: jvp(*tangents, *ctx.saved_tensors))
    return Op.apply


def normal(*shapes, dtype=torch.float64):
    return lambda: [torch.randn(shape, dtype=dtype) for shape in shapes]


def given(*values, dtype=torch.float64):
    return lambda: [torch.tensor(each, dtype=dtype) for each in values]


def as_if_contiguous(x):
    """What a kernel reads through a bare pointer. Past the end of the memory it finds zeros."""
    memory = torch.tensor([], dtype=x.dtype).set_(x.untyped_storage())[x.storage_offset() :]
    return F.pad(memory, (0, x.numel()))[: x.numel()].view(x.shape)


def pulled(function, grad, *inputs):
    """PyTorch's own gradients."""
    return torch.func.vjp(function, *inputs)[1](grad)


LABELS = torch.tensor([2, 0, 3])


def token_losses(logits):
    return F.cross_entropy(logits, LABELS, reduction="none")


def token_slopes(logits):
    return logits.softmax(-1) - F.one_hot(LABELS, logits.shape[-1])


# Memory: strides, writes and buffers


@reported("pytorch/pytorch/issues/194719", normal((3, 4), 4))
def gradient_read_with_the_strides_of_the_input(wrong):
    def backward(ctx, g, x, w):
        g = as_if_contiguous(g) if wrong else g
        return g * w, (g * x).sum(0)

    return op(torch.mul, backward)


@reported("ROCm/TransformerEngine/pull/623", normal((3, 4)))
def broadcast_gradient_of_a_fused_cross_entropy(wrong):
    return op(token_losses, lambda ctx, g, x: (as_if_contiguous(g) if wrong else g)[:, None] * token_slopes(x))


@reported("cornellius-gp/gpytorch/issues/1543", lambda: [torch.randn(3, 5).double().T, torch.rand(()).double() + 1])
def no_gradient_for_a_strided_input(wrong):
    def kernel(x, length):
        scaled = x / length
        scaled = scaled.detach().contiguous() if wrong and not scaled.is_contiguous() else scaled
        return (-(scaled[:, None] - scaled).square().sum(-1)).exp() + 0 * length

    return kernel


@reported("pytorch/pytorch/issues/30303", lambda: [torch.randn(1, 3).double().expand(2, 3), torch.randn(3, 2).double()])
def product_with_an_expanded_input(wrong):
    def backward(ctx, g, x, w):
        dx = g @ w.T
        return dx.mean(0).expand_as(x) if wrong and x.stride(0) == 0 else dx, x.T @ g

    return op(torch.matmul, backward)


@reported("linkedin/Liger-Kernel/issues/272", normal((3, 4)))
def forward_stores_its_gradient_in_the_logits(wrong):
    def forward(x):
        losses = token_losses(x)
        if wrong:
            x.data.copy_(token_slopes(x))
        return losses

    return op(forward, lambda ctx, g, x: g[:, None] * (x if wrong else token_slopes(x)))


@reported("unslothai/unsloth/issues/5002", normal((3, 4)))
def backward_stores_its_gradient_in_the_logits(wrong):
    def backward(ctx, g, x):
        return (x.data if wrong else x.clone()).copy_(g[:, None] * token_slopes(x))

    return op(token_losses, backward)


@reported("pytorch/pytorch/issues/1532", normal(5, 5))
def gate_workspace_reused_by_backward(wrong):
    def backward(ctx, g, x, h):
        ctx.gates = gates = getattr(ctx, "gates", x.sigmoid())  # stands for what forward has kept
        dh = g * gates
        return (gates if wrong else gates.clone()).mul_(1 - gates).mul_(g * h).clone(), dh

    return op(lambda x, h: x.sigmoid() * h, backward)


@reported("pytorch/FBGEMM/pull/5754", normal((6, 2)))
def truncated_rows_left_uninitialized(wrong):
    def backward(ctx, g, x):
        dx = torch.empty_like(x) if wrong else torch.zeros_like(x)
        dx[:4] = g
        return dx

    return op(lambda x: x[:4].clone(), backward)


@reported("RobinBruegger/RevTorch/issues/3", normal(16))
def dropout_drawn_anew_in_backward(wrong):
    def block(x):
        def backward(ctx, g, x):
            with torch.random.fork_rng():
                if not wrong:
                    torch.set_rng_state(state)
                return F.dropout(g) * (1 - x.tanh() ** 2)

        state = torch.manual_seed(0).get_state()
        return op(lambda x: F.dropout(x.tanh()), backward)(x)

    return block


# Only some gradients


@reported("tracel-ai/burn/pull/4069", normal(2, 3, 2))
def cat_loses_its_place_after_a_constant(wrong):
    def backward(ctx, g, *parts):
        found, start = [], 0
        for part, is_needed in zip(parts, ctx.needs_input_grad):
            found.append(g[start : start + len(part)] if is_needed else None)
            start += len(part) if is_needed or not wrong else 0
        return tuple(found)

    return op(lambda *parts: torch.cat(parts), backward)


@reported("mgmalek/efficient_cross_entropy/pull/8", normal((3, 5), (4, 5)))
def fused_projection_with_a_frozen_weight(wrong):
    def backward(ctx, g, x, w):
        slopes, found = g[:, None] * token_slopes(x @ w.T), {} if wrong else {"x": None, "w": None}
        if ctx.needs_input_grad[0]:
            found["x"] = slopes @ w
        if ctx.needs_input_grad[1]:
            found["w"] = slopes.T @ x
        return found["x"], found["w"]

    return op(lambda x, w: token_losses(x @ w.T), backward)


@reported("open-lm-engine/accelerated-model-architectures/pull/445", normal((4, 3)))
def final_state_gets_no_gradient(wrong):
    def recur(x):
        states = [x[0].tanh()]
        for row in x[1:]:
            states.append((row + states[-1] / 2).tanh())
        return torch.stack(states), states[-1].clone()

    return op(recur, lambda ctx, dy, dh, x: pulled(recur, (dy, 0 * dh if wrong else dh), x))


@reported("linkedin/Liger-Kernel/issues/968", normal((3, 4)))
def unreduced_loss_scaled_by_its_first_gradient(wrong):
    return op(token_losses, lambda ctx, g, x: (g[0] if wrong else g[:, None]) * token_slopes(x))


@reported("pytorch/pytorch/issues/181146", lambda: 2 * [torch.randn(4).double()])
def one_tensor_in_two_places(wrong):
    def backward(ctx, g, a, b):
        return None if wrong and a.data_ptr() == b.data_ptr() else g * b.sin(), g * a * b.cos()

    return op(lambda a, b: a * b.sin(), backward)


# Forward mode


@reported("ml-explore/mlx/issues/3627", normal(4, 4), has_jvp=True)
def where_with_a_constant_first_branch(wrong):
    mask = torch.tensor([True, False, False, True])

    def jvp(ta, tb, a, b):
        if ta is None and wrong:
            return torch.zeros_like(a)
        return torch.where(mask, 0 if ta is None else ta, 0 if tb is None else tb)

    return op(lambda a, b: torch.where(mask, a, b), lambda ctx, g, a, b: (g * mask, g * ~mask), jvp, materialize=False)


@reported("ml-explore/mlx/issues/3634", given([2.0, 0.7], [3.0, 1.5]), has_jvp=True)
def power_uses_its_first_tangent_twice(wrong):
    def jvp(ta, tb, a, b):
        first = tb if ta is None else ta
        terms = zip([ta, tb], pulled(torch.pow, torch.ones_like(a), a, b))
        return sum(slope * (first if wrong else tangent) for tangent, slope in terms if tangent is not None)

    return op(torch.pow, lambda ctx, g, a, b: pulled(torch.pow, g, a, b), jvp, materialize=False)


# Special points and ranges


@reported("jax-ml/jax/issues/11479", given([0.0, 0.8, -1.5]))
def bessel_i0_at_zero(wrong):
    def backward(ctx, g, x):  # as exp(|x|) * i0e(|x|), where the slope of |x| at 0 is taken for 1 in one factor only
        return g * torch.where((x == 0) & wrong, 1, torch.special.i1(x))

    return op(torch.i0, backward)


@reported("tensorflow/tensorflow/issues/119476", given([0.0, 1.5, 0.3], [2.0, 0.5, 3.0]))
def xlogy_masked_at_zero(wrong):
    return op(torch.xlogy, lambda ctx, g, x, y: (g * y.log() * ((x != 0) | (not wrong)), g * x / y))


@reported("pytorch/pytorch/issues/47671", given([-2.0, -1.0, 1.0, 2.0]))
def elu_branches_on_its_output(wrong):
    def elu(x):
        return torch.where(x > 0, x, -2 * x.expm1())

    return op(elu, lambda ctx, g, x: g * torch.where((elu(x) if wrong else x) > 0, 1, -2 * x.exp()))


@reported("pytorch/pytorch/issues/193040", given([2e-3], [2e-3], dtype=torch.float16))
def atan2_overflows_in_float16(wrong):
    def backward(ctx, g, a, b):
        g, a, b = [x if wrong or x.dtype != torch.float16 else x.float() for x in (g, a, b)]
        inverse = (a * a + b * b).reciprocal()
        return g * b * inverse, -g * a * inverse

    return op(torch.atan2, backward)


@reported("tenstorrent/tt-metal/issues/52376", given([2e19, 3e19], dtype=torch.float32))
def division_squares_a_large_divisor(wrong):
    return op(lambda x: 1e19 / x, lambda ctx, g, x: -g * (1e19 * (x * x).reciprocal() if wrong else 1e19 / x / x))


# Second derivatives


@reported("jax-ml/jax/issues/5054", given([0.0, 0.4, -1.3]), order=2)
def sinc_is_a_constant_at_zero(wrong):
    def sinc(x):
        safe = torch.pi * torch.where(x == 0, 1, x)
        return torch.where(x == 0, 1 if wrong else 1 - (torch.pi * x) ** 2 / 6, safe.sin() / safe)

    return sinc


@reported("chainer/chainer/issues/4264", given([-0.5, -1.0, 0.7]), order=2)
def double_backward_divides_by_the_gradient(wrong):
    def slope(x):
        return torch.where(x < 0, x.exp(), 1)

    def double_backward(ctx, gg, x, g):
        return gg * g * slope(x) * (x < 0), gg * (g * slope(x)) / g if wrong else gg * slope(x)

    return op(F.elu, lambda ctx, g, x: op(lambda x, g: g * slope(x), double_backward)(x, g))


@reported("pytorch/pytorch/issues/79609", normal(4), order=2, has_jvp=True)
def forward_over_reverse_of_a_logistic_loss(wrong):
    """The report gives the symptom only: here the tangent of `grad` is left out."""

    def curvature(x):
        return x.sigmoid() * (-x).sigmoid()

    backward = op(
        lambda x, g: g * x.sigmoid(),
        lambda ctx, gg, x, g: (gg * g * curvature(x), gg * x.sigmoid()),
        lambda tx, tg, x, g: tx * g * curvature(x) + (0 if wrong else tg * x.sigmoid()),
    )
    return op(F.softplus, lambda ctx, g, x: backward(x, g), lambda t, x: t * x.sigmoid())


# Formulas


@reported("tensorflow/tensorflow/issues/4859", normal((3, 2), (2, 4), dtype=torch.complex128))
def complex_product_without_conjugates(wrong):
    return op(torch.matmul, lambda ctx, g, a, b: (g @ b.T, a.T @ g) if wrong else (g @ b.mH, a.mH @ g))


@reported("tracel-ai/burn/issues/5604", normal((1, 5)))
def overhanging_window_divided_by_the_kernel(wrong):
    counts = torch.tensor([2, 2, 2 if wrong else 1])
    return op(
        lambda x: F.avg_pool1d(x, 2, ceil_mode=True), lambda ctx, g, x: (g / counts).repeat_interleave(2, 1)[:, :5]
    )


@reported("nerfstudio-project/gsplat/issues/153", lambda: [F.normalize(torch.randn(3, 4).double())])
def quaternion_normalized_in_forward_only(wrong):
    def first_column(q):
        w, x, y, z = q.unbind(-1)
        return torch.stack([1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)], -1)

    def forward(q):
        return first_column(F.normalize(q))

    return op(forward, lambda ctx, g, q: pulled(first_column, g, F.normalize(q)) if wrong else pulled(forward, g, q))


@reported("pymc-devs/pytensor/issues/1230", normal((3, 3), (3, 1)))
def unit_diagonal_gets_a_gradient(wrong):
    def solve(a, b, upper=False):
        return torch.linalg.solve_triangular(a, b, upper=upper, unitriangular=True)

    def backward(ctx, g, a, b):
        db = solve(a.T, g, upper=True)
        return -(db @ solve(a, b).T).tril(0 if wrong else -1), db

    return op(solve, backward)


@reported("triton-lang/triton/issues/5660", normal((4, 3), (4, 3), (4, 3), dtype=torch.float16))
def attention_backward_is_always_causal(wrong):
    def backward(ctx, g, *inputs):
        g, q, k, v = [x.double() for x in (g, *inputs)]
        p = (q @ k.T).softmax(-1)
        scores = p * (g @ v.T - (g * (p @ v)).sum(-1, keepdim=True))
        p, scores = (p.tril(), scores.tril()) if wrong else (p, scores)
        return scores @ k, scores.T @ q, p.T @ g

    return op(lambda q, k, v: ((q.double() @ k.double().T).softmax(-1) @ v.double()).to(q.dtype), backward)


@reported("jax-ml/jax/pull/40647", normal(4, 3))
def transposed_sparse_product_swaps_no_indices(wrong):
    rows, columns = torch.tensor([0, 0, 1, 2]), torch.tensor([0, 2, 0, 1])

    def backward(ctx, g, values, x):
        dx = torch.zeros_like(x).index_add(0, rows, values * g[columns])
        return g[rows] * x[columns] if wrong else g[columns] * x[rows], dx

    return op(lambda values, x: torch.zeros_like(x).index_add(0, columns, values * x[rows]), backward)
