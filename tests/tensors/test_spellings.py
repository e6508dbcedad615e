"""PyTorch's spellings: each line runs in PyTorch and here, and must give the same."""

import inspect
import operator
import pickle
import re
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import einops
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch

import minigrad as mg
from minigrad.core.exports import _INSTEAD
from minigrad.nn import functional as F
from minigrad.tensors import aliases
from minigrad.tensors.advice import INSTEAD
from minigrad.tensors.spellings import Spellings

RANDOM = np.random.default_rng(0)
DATA = {
    "x": RANDOM.normal(size=(2, 3, 4)).astype(np.float32),
    "m": RANDOM.normal(size=(3, 4)).astype(np.float32),
    "p": RANDOM.uniform(0.1, 0.9, (3, 4)).astype(np.float32),
    "v": np.float32([4, 1, 9, 1, 9, 6]),  # with ties
    "i": np.array([[3, 0], [1, 2]]),
    "k": np.array([2, 0]),
}


def lines(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(" | ")]


# `T` is the library. These also run under `jit` and `vmap`.
EVERYWHERE = lines("""
    x.sum(dim=1, keepdim=True) | x.sum(1, True) | x.mean(dim=(0, 2)) | x.mean(-1, keepdim=True) | x.sum(dim=())
    x.sum(dim=1, keepdims=True) | T.sum(x, dim=[0, 1]) | T.mean(x, 1, True) | x.prod(dim=1) | x.logsumexp(dim=1)
    (x > 0).any(dim=1) | T.all(x > 0, dim=1, keepdim=True) | x.argmax(dim=1) | T.argmin(x, 1, True) | x.cumsum(dim=1)
    T.cumprod(x, dim=0) | x.logcumsumexp(dim=1) | x.nansum(dim=1) | x.nanmean(dim=1) | (x > 0).count_nonzero(dim=1)
    x.max(dim=1) | x.min(dim=-1, keepdim=True) | x.max(1, keepdim=True) | x.max(1, True) | T.max(x, dim=0).indices
    v.max(dim=0) | v.min(dim=0).values | v[0].max(dim=0) | T.max(m, p) | m.min(p) | T.max(m, T.tensor(0.5))
    x.amax(dim=(0, 1)) | T.amin(x, 1, True) | x.amax() | x.quantile(0.25, dim=1, keepdim=True)
    x.var(dim=1) | x.std(dim=(0, 2), keepdim=True) | x.var(1, unbiased=False) | x.var(False) | x.std(1, True, True)
    T.var(x, 1, keepdim=True) | x.std(dim=1, correction=0) | x.var(unbiased=True)
    x.median(dim=2) | T.median(x, dim=1, keepdim=True) | v.median() | v.cummax(0) | v.cummin(0) | T.cummin(x, dim=1)
    x.sort(dim=1, descending=True) | x.sort(1, True) | T.sort(v, dim=0, stable=True) | x.argsort(dim=1)
    x.topk(2, dim=1) | x.topk(2, largest=False) | x.topk(2, 1, True, True) | T.topk(x, 2, 1, False)
    x.norm() | x.norm(dim=1) | x.norm(1, (1, 2), True) | T.norm(x, p=float("inf"), dim=-1) | m.norm("nuc")
    T.linalg.norm(x, dim=1, keepdim=True) | T.linalg.vector_norm(x, dim=(0, 1)) | T.fft.rfft(x, dim=1).abs()
    T.fft.fft2(x, dim=(0, 1)).real | x.softmax(1) | T.softmax(x, dim=-1) | x.log_softmax(dim=0) | T.log_softmax(x, 1)
    F.softmax(x, dim=1) | F.log_softmax(x, dim=0) | F.normalize(x, p=2, dim=-1) | F.glu(x, dim=0)
    F.cosine_similarity(m, p, dim=0) | F.pairwise_distance(m, p, keepdim=True)
    x.size() | x.size(1) | x.size(-1) | x.dim() | x.ndimension() | T.numel(x) | x.nelement() | x.element_size()
    T.is_floating_point(x) | i.is_floating_point() | x.is_complex() | x.is_cuda | x.is_cpu | x.is_mps | x.is_xpu
    x.view(-1, 4) | x.view(x.size(0), -1) | x.view((4, 6)) | m.view(x.size()[1:]) | v.view_as(x[..., 0])
    v.reshape_as(x[..., 0]) | x.unsqueeze(1) | T.unsqueeze(x, dim=-1) | x.squeeze(dim=0) | x[:1].squeeze(dim=(0, 1))
    x[:1, :1].squeeze(0, 1) | x.flatten(1) | x.flatten(0, -2) | T.flatten(x, start_dim=1) | v[0].flatten()
    T.unflatten(x, 2, (-1, 2)) | x.permute(2, 0, 1) | T.permute(x, (1, 0, 2)) | x.transpose(0, 1) | x.transpose(-2, -1)
    m.transpose(1, 0) | m.transpose(dim0=0, dim1=1) | T.transpose(m, 0, 1) | m.t() | T.t(v) | x.swapdims(0, 2)
    T.movedim(x, 0, 2) | x.movedim(0, 1) | x.moveaxis(0, 1) | m.expand(2, -1, -1) | m[:, :1].expand((3, 5))
    m.expand_as(x) | m.broadcast_to((2, 3, 4)) | x.transpose(1, 2).contiguous().view(2, -1) | T.clone(x) | x.clone()
    x.repeat(2, 1, 2) | m.repeat(1, 2) | v.repeat(3, 1) | m.repeat((2, 1)) | m.repeat(2, 1, 1) | m.tile(2, 1)
    x.repeat_interleave(2, dim=1) | T.repeat_interleave(m, 2) | x.flip(0, 2) | x.flip(dims=[1]) | T.flip(x, dims=(1,))
    x.roll(1, 2) | T.roll(x, shifts=(1, 2), dims=(0, 2)) | m.tril() | T.triu(m, diagonal=1) | m.triu(1) | v.diag()
    x.diagonal(dim1=1, dim2=2) | x.diff(dim=1) | T.cat([m, p], dim=1) | T.cat((m, p)) | T.stack([m, p], dim=-1)
    T.concat([m, p], dim=1) | x.split(3, dim=2) | v.split([1, 5]) | T.split(v, 4, dim=0) | v.chunk(4) | x.unbind(1)
    T.chunk(x, 2, dim=-1) | T.tensor_split(v, 4) | T.unbind(m, dim=1) | T.narrow(x, 2, -3, 2) | x.select(1, -1)
    x.unfold(2, 2, 1) | v.unfold(0, 3, 2) | m.gather(1, i) | T.gather(m.t(), dim=0, index=i) | m.index_select(1, k)
    T.index_select(x, 1, k) | T.take_along_dim(m[:2], i, dim=1) | m.masked_fill(p > 0.5, -1e9) | m.where(p > 0.5, p)
    T.masked_fill(x, p > 0.5, 2) | i.masked_fill(i > 1, 7.0) | m.scatter(1, i, p.detach()) | m.scatter(1, i, 1.0)
    T.scatter(m[:2], 1, i, p[:2, :2]) | T.scatter_add(m, 1, i, p[:2, :2]) | m.scatter_add(dim=1, index=i, src=p.data)
    T.index_add(m, 0, k, p[:2], alpha=2) | m.index_copy(1, k, p[:, :2]) | m.index_fill(1, k, 3)
    m.add(p, alpha=2) | m.add(1, alpha=0.5) | T.sub(m, p) | m.sub(p, alpha=3) | m.subtract(p) | T.mul(m, p)
    m.mul(2) | m.multiply(p) | m.div(p) | T.div(m, p, rounding_mode="floor") | (-i).div(2, rounding_mode="trunc")
    m.div(p, rounding_mode="trunc") | T.true_divide(i, 2) | T.neg(m) | m.neg() | p.pow(m) | T.rsqrt(p) | p.reciprocal()
    i.floor_divide(2) | m.remainder(0.7) | T.fmod(m, 0.7) | m.maximum(p) | m.minimum(p) | m.clamp(min=0) | m.trunc()
    T.clamp(m, -0.5, 0.5) | T.clamp_min(m, 0) | T.clamp_max(m, 0) | m.nan_to_num() | T.lerp(m, p, 0.3) | m.lerp(x, p)
    p.log2(), p.log10(), p.exp2(), p.tan(), p.sinh(), p.cosh(), p.asin(), p.acos(), p.atan(), p.atan2(m), p.atanh()
    p.erf(), p.erfc(), p.erfinv(), p.lgamma(), T.lgamma(p), p.digamma()
    m.eq(p), m.ne(p), m.lt(p), m.le(p), m.gt(p), m.ge(p), m.isnan(), m.isinf(), m.isfinite(), m.isclose(p)
    T.eq(i, 1), T.ne(i, 1), T.lt(i, 1), T.le(i, 1), T.gt(i, 1), T.ge(i, 1)
    i.logical_and(k), i.logical_or(k), i.logical_xor(k), i.logical_not()
    T.addcmul(m, p, m, value=2) | T.addcdiv(m, m, p, value=-1) | T.mm(m, p.t()) | m.mm(p.t()) | x.matmul(p.t())
    T.bmm(x, x.mT), x.bmm(x.mT) | T.mv(m, p[0]), m.mv(p[0]) | v.outer(v) | T.addmm(v[:3], m, p.t(), beta=0.5, alpha=2)
    T.baddbmm(x[..., :3], x, x.mT) | T.det(m[:, :3]) | T.inverse(m[:, :3]) | T.einsum("ij,kj->ik", [m, p])
    T.tensordot(x, m, dims=2) | T.cross(m[:, :3], p[:, :3], dim=1)
    m.double(), i.half(), i.float(), m.long(), m.int(), m.short(), m.char(), i.byte(), i.bool(), i.bfloat16().float()
    m.to(T.float64) | i.to(dtype=T.float) | m.to("cpu", T.double, non_blocking=True) | i.to(m) | i.type_as(m)
    m.type(T.long) | i.type(T.FloatTensor) | m.cpu() | m.to(m.device, copy=True) | m.data * p
    m.new_zeros(2, 3), i.new_ones((2,)), m.new_full((2,), 3), m.new_tensor([1, 2]), m.new_empty(2, dtype=T.int).shape
    T.zeros(2, 3), T.ones(x.size(0), 1, 2, dtype=T.long), T.zeros(size=(2,)), T.full(size=(2,), fill_value=0.5)
    T.empty(2, 3).shape, T.empty_like(m).shape, T.arange(end=3), T.arange(1, end=3), T.linspace(0, 1, steps=3)
    T.FloatTensor([1, 2]), T.LongTensor(2, 3).shape, T.DoubleTensor([1]), T.IntTensor([1]), T.BoolTensor([True])
    T.meshgrid([v, v[:2]], indexing="ij") | T.cat([T.tensor([]), m], axis=0)
    m.masked_fill(m > 0, T.finfo(m.dtype).min)
    m.device.type, T.iinfo(i.dtype).max | T.sub(m, p, alpha=2)
    T.add(m, p, alpha=2), T.subtract(m, p, alpha=2), T.tile(m, dims=(2,)), T.softmax(input=m, dim=0)
    m.masked_fill(m > 0, T.nan).nan_to_num(3.0)
    T.as_tensor(m), T.is_tensor(m), T.is_tensor(1)
    (m * 1).add_(p, alpha=2).sub_(1).mul_(p).div_(2).neg_().clamp_(-1, 1).pow_(2) | (m * 1).lerp_(p, 0.7).abs_()
    (m * 1).addcmul_(p, p, value=2).addcdiv_(p, p + 1).clamp_min_(0).clamp_max_(2).clip_(0.5).nan_to_num_()
    p.data.clone().erfinv_().sqrt_().rsqrt_().log_().square_().add_(1).reciprocal_()
    (m * 1).exp_(), (m * 1).tanh_(), (m * 1).sigmoid_(), (m * 1).floor_(), (m * 1).ceil_(), (m * 1).round_()
    (m * 1).tril_(), (m * 1).triu_(diagonal=1) | (m * 1).masked_fill_(p > 0.5, 0) | (m * 1).addmm_(m[:, :3], p)
    (m * 1).relu_() | (m * 1).sign_()
    (m * 1).copy_(p[0]) | (m * 1).zero_() | (m * 1).fill_(2) | (i * 1).copy_(v[:2]) | m.t().contiguous().add_(1)
    T.zeros(2, 4).scatter_(1, i, 1) | (m * 1).scatter_add_(1, i, p[1:, 2:]) | (m * 1).index_add_(0, k * 0, p[:2])
    (m * 1).index_copy_(0, k, p[:2]) | (m * 1).index_fill_(0, k, 1) | x.max(dim=1).values.add_(1) * 1
    einops.rearrange(x, "a b (c d) -> b (a d) c", d=2) | einops.reduce(x, "a b c -> c", "mean")
    einops.repeat(m, "a b -> n a (b r)", n=2, r=3) | einops.einsum(x, m, "a b c, d c -> a d")
    einops.rearrange([m, p], "n a b -> a (n b)") | einops.pack([x, x[..., 0]], "a b *")[0]
    einops.unpack(x, [[1], [3]], "a b *")
""")
# Their sizes depend on the data, they give Python's values, or they make a layer.
EAGER = lines("""
    (m > 0).nonzero(as_tuple=False) | T.nonzero(m > 0, as_tuple=True) | T.nonzero(m > 0, as_tuple=False) | i.unique()
    (m > 0).argwhere() | T.masked_select(x, p > 0.5) | T.unique(i, sorted=True, return_counts=True) | k.bincount()
    m.equal(m), m.equal(p), m.allclose(m + 1e-9) | T.from_numpy(np.ones(2)) | T.device("cuda", 1).type
    m.to(T.device("cpu")) | T.cuda.is_available() | T.tensor([1.0, np.nan, 3]).median(dim=0) | v[:0].chunk(2)
    T.tensor([1.0, np.nan, 3]).cummax(0) | T.autograd.grad((m * m).sum(), [m], grad_outputs=T.tensor(2.0))
    T.nn.Softmax(dim=1)(x) | T.nn.LogSoftmax(dim=0)(x) | T.nn.GLU(dim=0)(x) | T.nn.Flatten(start_dim=0, end_dim=1)(x)
    T.nn.Unflatten(dim=2, unflattened_size=(2, 2))(x) | T.nn.CosineSimilarity(dim=0)(m, p)
    T.nn.Linear(4, 2).double().cpu()(m.double()).shape | T.nn.Linear(4, 2).to(T.half).float().weight.new_ones(1)
    T.nn.Linear(4, 2).to("cpu", dtype=T.bfloat16).bias.element_size() | T.accelerator.current_accelerator()
    T.autograd.Variable(m, requires_grad=True).is_leaf | m.requires_grad_().backward(gradient=p.detach())
    list(T.utils.data.DataLoader(T.utils.data.TensorDataset(m.detach()), batch_size=2))
""")


def as_function(line, library):
    namespace = {"T": library, "F": library.nn.functional, "np": np, "einops": einops}
    return eval(f"lambda {', '.join(DATA)}: ({line})", namespace)


def inputs(library, requires_grad=False):
    return [library.tensor(x, requires_grad=requires_grad and x.dtype.kind == "f") for x in DATA.values()]


def leaves(result):
    return [x for part in result for x in leaves(part)] if isinstance(result, tuple | list) else [result]


def assert_same(ours, theirs):
    assert len(leaves(ours)) == len(leaves(theirs))
    for a, b in zip(leaves(ours), leaves(theirs)):
        if not isinstance(b, torch.Tensor):
            assert a == b
        else:
            assert_allclose(
                a.numpy(), b.detach().numpy(), rtol=2e-3 if b.dtype == torch.half else 2e-5, atol=2e-6, strict=True
            )


def gradients(line, library):
    given = inputs(library, requires_grad=True)
    result = as_function(line, library)(*given)
    terms = [(y * y + y).sum().double() for y in leaves(result) if getattr(y, "requires_grad", False)]
    if terms:
        sum(terms).backward()
    return result, [library.zeros_like(x) if x.grad is None else x.grad for x in given]


@pytest.mark.parametrize("line", EVERYWHERE + EAGER)
def test_values_types_and_gradients_are_pytorchs(line):
    assert_same(gradients(line, mg), gradients(line, torch))


def only_tensors(function):
    return lambda *given: [y for y in leaves(function(*given)) if hasattr(y, "numpy")]


def test_under_vmap():
    batches = [np.stack([x, np.flip(x, -1)]) for x in DATA.values()]
    for line in EVERYWHERE:
        found = mg.vmap(only_tensors(as_function(line, mg)))(*map(mg.tensor, batches))
        expected = only_tensors(as_function(line, torch))(*[torch.tensor(x[1]) for x in batches])
        assert_same([y[1] for y in found], expected)


SAMPLE = [
    line for line in EVERYWHERE if line.startswith(("x.view(x.size", "x.max(dim=1)", "T.zeros(2, 4)", "einops.rep"))
]


@pytest.mark.parametrize("line", [pytest.param(x, marks=() if x in SAMPLE else pytest.mark.large) for x in EVERYWHERE])
def test_a_jitted_function_compiles_whole(line):
    step = mg.jit(as_function(line, mg))
    step(*[x * 1 for x in inputs(mg)])
    assert_same(step(*inputs(mg)), as_function(line, torch)(*inputs(torch)))
    assert "a whole call" in step.explain(), step.explain()


def test_every_spelling_is_tried():
    tried = set(re.findall(r"\.(\w+)", Path(__file__).read_text("utf-8")))
    names = {name for name in [*vars(Spellings), *vars(aliases)] if name[0] != "_"}
    assert names - tried == set()


def test_every_function_with_an_axis_takes_dim():
    functions = [getattr(owner, name) for owner in (mg, mg.linalg, mg.fft, F) for name in owner.__all__]
    for function in filter(inspect.isfunction, functions):
        if "axis" in inspect.signature(function).parameters and function is not mg.repeat:
            with pytest.raises(TypeError) as caught:
                function(dim=0)
            assert "unexpected keyword argument 'dim'" not in str(caught.value)


def test_numpys_forms_keep_their_meaning():
    for line in lines("""
        x.max(1) | x.var(1) | x.std() | m.repeat(2, 1) | k.repeat((2, 1)) | x.transpose(1, 0, 2) | m.transpose((0, 1))
        T.split(v, 2) | T.median(v) | (m > 0).nonzero() | x.size | m.max(np.array(0)) | T.zeros((2, 3), T.int8)
    """):
        ours = eval(line, {"T": mg, "np": np} | dict(zip(DATA, inputs(mg))))
        for a, b in zip(leaves(ours), leaves(eval(line, {"T": np, "np": np} | DATA)), strict=True):
            assert_allclose(a, b, rtol=1e-6)
    assert mg.scatter(mg.zeros((1, 2)), 1, 7.0, np.int64(1)).tolist() == [[0, 7]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m.transpose(0, 1)", "swapaxes"),
        ("x.max(axis=1, keepdim=True)", "dim=d, keepdim=k.*axis=d, keepdims=k"),
        ("x.var(axis=1, keepdim=True)", "n - 1"),
        ("x.sum(axis=1, dim=1)", "only one"),
        ("x.max(dim=(0, 1))", "amax"),
        ("x.squeeze(0)", r"squeeze\(dim=0\)"),
        ("m.repeat(2, dim=1)", "repeat_interleave"),
        ("m.view(T.int32)", "bits"),
        ("T.Tensor(2, 3)", r"mg.zeros\(2, 3\)"),
        ("T.FloatTensor(m.size())", "a shape or data"),
        ("x.size(3)", "out of range"),
        ("v.split([1, 2])", "add up"),
        ("v.narrow(0, 4, 3)", "do not fit"),
        ("m[:1].gather(1, i)", "none longer"),
        ("m.scatter(1, i, p[:1])", "none longer"),
        ("m.index_add(0, k, p)", "need a source"),
        ("T.max(m, T.tensor(0))", "mg.maximum"),
        ("T.scatter(m[:2], 1, i, 1)", "either may be the axis"),
        ("m.expand(4)", "broadcast"),
        ("x.t()", "mT"),
        ("i.add_(0.5)", "cannot store"),
        ("v.mul(0).multinomial(2)", "above 0"),
        ("v.bernoulli()", "from 0 to 1"),
        ("T.autograd.grad(m.requires_grad_().sum(), p.requires_grad_())", "allow_unused"),
    ],
)
def test_what_is_ambiguous_or_wrong_raises(line, message):
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=message):
        as_function(line, mg)(*inputs(mg))


def test_size_is_still_an_integer(tmp_path):
    x = mg.ones((2, 3))
    assert (
        isinstance(x.size, int) and f"{x.size} {x.size!r}" == "6 6" and type(pickle.loads(pickle.dumps(x.size))) is int
    )
    assert (x.numpy() / x.size).dtype == (np.float32(1) / x.size).dtype == (x / x.size).dtype == np.float32
    mg.save({"n": x.size}, tmp_path / "n")
    assert mg.load(tmp_path / "n") == {"n": 6}


def test_dynamic_sizes():
    def f(x):
        y = x.view(x.size(0), -1).unsqueeze(1).expand(-1, 2, -1).flatten(1).chunk(2, dim=1)[0].max(dim=1).values
        return y / x.size + x.new_ones(x.size(0)) + einops.reduce(x, "b c (d 2) -> b", "sum")

    graph = mg.Graph.trace(f, mg.tensor(DATA["x"]), input_names=["x"], output_names=["y"], dynamic_axes={"x": {0: "n"}})
    x = np.tile(DATA["x"], (3, 1, 1))[:5]
    assert_allclose(graph.run(x=x)["y"], f(mg.tensor(x)), rtol=1e-6)


# Writes


@pytest.mark.parametrize(
    "write",
    [
        "x[0].add_(1)",
        "x.view(-1).zero_()",
        "x[0][0].fill_(2)",
        "x.detach().mul_(2)",
        "x.data.t().zero_()",
        "x.unfold(0, 1, 1).zero_()",
    ],
)
def test_a_write_to_a_view_is_not_lost_in_silence(write):
    x = mg.ones((2, 2))
    with pytest.raises(TypeError, match="write"):
        eval(f"{write}, x.sum()")
    assert_array_equal(x, np.ones((2, 2)))


def test_writes_follow_the_rules_of_augmented_assignment():
    x = mg.ones((2, 2), requires_grad=True)
    for write in x.zero_, x.normal_, lambda: x.add_(1):
        with pytest.raises(RuntimeError, match="no_grad"):
            write()
    with mg.no_grad():
        assert x.mul_(2) is x
        x[0] = x[0].zero_()
    assert x.is_leaf and x.tolist() == [[0, 0], [2, 2]]


def test_writes_through_data_reach_the_tensor():
    def run(T, jit=lambda f: f):
        w, other = T.nn.Parameter(T.tensor(DATA["m"])), T.nn.Parameter(T.tensor(DATA["p"]))

        @jit
        def step():
            (w * w).sum().backward()
            w.grad.data.clamp_(-1, 1)
            w.data.add_(w.grad, alpha=-0.1)
            w.data -= 0.1 * other.data
            w.data[0] += 1
            w.data[1, 1] = 5
            other.data = w.data * 0.5
            w.grad.data.zero_()

        held = w.data
        for _ in range(3):
            step()
        held.mul_(2)
        assert w.is_leaf and w.requires_grad
        return w, other, held, w.grad

    assert_same(run(mg), run(torch))
    assert_same(run(mg, mg.jit), run(torch))
    with pytest.raises(TypeError, match="shape"):
        mg.ones(2).data = mg.ones(3)


@pytest.mark.parametrize("jit", [lambda f: f, mg.jit], ids=["eager", "jit"])
def test_writes_to_slices_of_data_and_to_elements_are_passed_on(jit):
    def run(T, jit=lambda f: f):
        w, v, i = T.nn.Parameter(T.tensor(DATA["m"])), T.tensor(DATA["v"]), T.tensor(1)

        @jit
        def step():
            data, element = w.data, v[0]
            data[0].zero_()
            before = data.sum()
            w.data[1:][0, 2:].mul_(2)
            w.data[i] += 1
            w.data[[2]].zero_()  # a copy
            w.data.data[2, 0].add_(before)
            v.add_(1)
            element.mul_(2).add_(1)
            y = w[2] * v[:4]
            y[-1].mul_(y[0].clone())
            y.sum().backward()

        for _ in range(3):
            step()
        return w, v, w.grad

    assert_same(run(mg, jit), run(torch))


def test_an_assignment_to_data_leaves_the_earlier_data_on_its_own():
    def run(T):
        w = T.nn.Parameter(T.ones(2))
        old = w.data
        w.data = T.zeros(2)
        old.mul_(3)
        between = w.clone()
        w.data = old
        old.add_(1)
        leaf = T.ones(2).data.requires_grad_()
        leaf.data.mul_(2)
        return between, w, old, leaf, leaf.data.requires_grad

    assert_same(run(mg), run(torch))


def test_a_jitted_function_writes_to_the_owner_of_the_data_it_is_given():
    step, tensors = mg.jit(lambda data: data.add_(1).sum()), [mg.zeros(2) for _ in range(3)]
    for x in tensors:
        step(x.data)
    assert [x.tolist() for x in tensors] == [[1, 1]] * 3


@pytest.mark.parametrize(
    "line",
    lines("""
        T.randn(N, 2) | T.rand((N,), dtype=T.double) | T.randn_like(T.ones(N)) | T.rand_like(T.ones(N).double())
        T.randint(5, (N,)) | T.randint(2, 5, size=(N,), dtype=T.float)
        T.randperm(N, generator=T.Generator().manual_seed(1)) | T.normal(1, 2, (N,))
        T.zeros(N).normal_(1, 3) | T.zeros(N).uniform_(-1, 3) | T.zeros(N).exponential_(2) | T.zeros(N).bernoulli_(0.2)
        T.bernoulli(T.full((N,), 0.7)) | T.multinomial(v, N, replacement=True) | v.expand(N, 6).multinomial(1)
        v.expand(N, 6).multinomial(3)
    """),
)
def test_random_numbers_are_distributed_as_pytorchs(line):
    def drawn(T):
        T.manual_seed(0), T.cuda.manual_seed_all(0)
        return as_function(line.replace("N", "4000"), T)(*inputs(T)).numpy()

    ours, theirs = drawn(mg), drawn(torch)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert_array_equal(ours, drawn(mg))
    for moment in np.mean, np.std:
        assert_allclose(moment(ours, 0), moment(theirs, 0), atol=0.1 * theirs.std())


def test_the_other_names_of_types():
    for name in ("half", "float", "double", "short", "int", "long", "cfloat", "cdouble"):
        assert f"torch.{getattr(mg, name)}" == str(getattr(torch, name))
    assert mg.cfloat != mg.cdouble and not {"float", "int"} & set(mg.__all__)


# Grad mode


def test_grad_modes_are_pytorchs():
    def modes(T):
        seen = []

        def note():
            seen.append(T.is_grad_enabled())

        for mode in T.inference_mode, T.set_grad_enabled:
            for flag in True, False:
                with mode(flag):
                    note()
                decorated = mode(flag)(note)
                note(), decorated(), note()
        T.inference_mode(note)()
        T.set_grad_enabled(False)
        note()
        with T.enable_grad():
            note(), T.set_grad_enabled(False), note()
        note(), T.set_grad_enabled(True), note()
        return seen

    assert modes(mg) == modes(torch)


@pytest.mark.parametrize("mode", [mg.no_grad, mg.enable_grad, mg.inference_mode])
def test_a_grad_mode_decorates_without_parentheses(mode):
    with mg.set_grad_enabled(mode is not mg.enable_grad):
        assert mode(lambda: mg.is_grad_enabled())() == (mode is mg.enable_grad)


@pytest.mark.parametrize("context", [nullcontext(), mg.no_grad()])
def test_a_block_that_catches_nothing_leaves_a_call_whole(context):
    settings = SimpleNamespace(context=context)

    @mg.jit
    def pick(x, i):
        with context, settings.context, nullcontext():
            return x[i]
        return x

    x = mg.arange(3.0)
    assert pick(x, mg.tensor([1])).tolist() == [1] and "whole call" in pick.explain()
    settings.context = suppress(IndexError)
    assert [pick(x, mg.tensor([i])).tolist() for i in (1, 1, 7)] == [[1], [1], [0, 1, 2]]


def test_einops_layers():
    import einops.layers.torch as theirs

    from minigrad.nn import einops as ours

    def model(T, layers):
        return T.nn.Sequential(layers.Rearrange("b c (h k) -> b k c h", k=2), layers.Reduce("b k c h -> b h", "max"))

    compiled = mg.jit(model(mg, ours))
    assert_same(compiled(mg.tensor(DATA["x"])), model(torch, theirs)(torch.tensor(DATA["x"])))
    assert "whole call" in compiled.explain()


def test_functions_name_their_first_parameter():
    assert list(inspect.signature(mg.softmax).parameters)[:2] == ["input", "dim"]


def test_a_jitted_function_that_turns_recording_off_does_so_each_time():
    @mg.jit
    def step(x):
        mg.set_grad_enabled(False)
        return x + 1

    for _ in range(3):
        with mg.enable_grad():
            step(mg.ones(2))
            assert not mg.is_grad_enabled()


@pytest.mark.parametrize("first", [pytest.param("einops", marks=pytest.mark.large), "minigrad"])
def test_einops_may_be_imported_before_or_after(first):
    code = f"import {first}, minigrad, einops; print(einops.rearrange(minigrad.ones(2, 3), 'a b -> b a').shape)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "(3, 2)\n"


# Names that we lack


def test_each_name_that_we_lack_raises_and_names_what_exists():
    x = mg.ones(2, 2)
    for name, advice in INSTEAD.items():
        assert hasattr(torch.Tensor, name)
        with pytest.raises(AttributeError, match=re.escape(f"no .{name}; use {advice}")):
            getattr(x, name)
    for advice in [*INSTEAD.values(), *[advice.format(name) for name, advice in _INSTEAD.items()]]:
        for owner, path in re.findall(r"(?<!\w)(mg|np|x|)\.([a-zA-Z_][\w.]*)", advice):
            operator.attrgetter(path)({"mg": mg, "np": np}.get(owner, x))


def test_completion_offers_only_what_works():
    offered = set(dir(mg.ones(2)))
    assert "unsqueeze" in offered and offered.isdisjoint(INSTEAD)


def test_a_parameter_takes_any_other_attribute():
    weight = mg.nn.Parameter(mg.ones(2))
    weight.norm = 3
    assert weight.norm == 3


def test_modules_give_advice_too():
    for module, name in (mg, "compile"), (mg.nn, "DataParallel"), (F, "gumbel_softmax"), (mg.autograd, "Function"):
        with pytest.raises(AttributeError, match="; use "):
            getattr(module, name)
