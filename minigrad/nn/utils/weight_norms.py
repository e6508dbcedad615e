"""Weight norm (Salimans and Kingma, 2016) and spectral norm (Miyato and others, 2018), with PyTorch's older keys."""

from functools import partial
from typing import Any, TypeVar

from ... import random
from ...autograd.modes import no_grad
from ...ops.arrays.shape import moveaxis
from ...ops.base.axes import one_axis
from ...ops.base.operands import cast, widen
from ...ops.linalg.norms import normalize, vector_norm
from ...tensors.creation import asarray
from ...tensors.tensor import Tensor
from ..convolution import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from ..hooks import RemovableHandle
from ..module import Module, Parameter
from .derived import Formula, derive, formula_of

M = TypeVar("M", bound=Module)


def _norms(weight: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`. As in PyTorch, -1 stands for `None`, the norm of all."""
    if dim is None or dim == -1:
        return asarray(vector_norm(widen(weight)))
    others = tuple([axis for axis in range(weight.ndim) if axis != one_axis("weight_norm", dim, weight.ndim)])
    return asarray(vector_norm(widen(weight), axis=others, keepdims=True))


def magnitudes(weight: Tensor, dim: int | None) -> Tensor:
    return _norms(weight, dim).astype(weight.real.dtype)


def with_magnitudes(g: Tensor, v: Tensor, dim: int | None) -> Tensor:
    return asarray(cast(v * (g / _norms(v, dim)), v.dtype))


def _parameter(function: str, module: Module, name: str) -> Parameter:
    if not isinstance(weight := vars(module).get(name), Parameter):
        raise ValueError(f"{function}: this {type(module).__name__} has no plain parameter {name!r}")
    return weight


def _weight_normed(module: Module, name: str, dim: int | None) -> Tensor:
    return with_magnitudes(getattr(module, f"{name}_g"), getattr(module, f"{name}_v"), dim)


@no_grad()
def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train the parameter as a magnitude `weight_g` for each slice along `dim`, and a direction `weight_v`."""
    weight = _parameter("weight_norm", module, name)
    for suffix, value in ("g", magnitudes(weight, dim)), ("v", weight):
        module.register_parameter(f"{name}_{suffix}", Parameter(value, weight.requires_grad))
    delattr(module, name)
    derive(module, name, Formula(_weight_normed, (dim,)))
    return module


@no_grad()
def _remove(module: M, name: str, what: str, read: Any, suffixes: tuple[str, ...]) -> M:
    if (formula := formula_of(module, name)) is None or formula.read is not read:
        raise ValueError(f"this {type(module).__name__} has no {what} of {name!r}")
    weight = Parameter(getattr(module, name), getattr(module, f"{name}_{suffixes[0]}").requires_grad)
    for suffix in suffixes:
        delattr(module, f"{name}_{suffix}")
    derive(module, name, None)
    module.register_parameter(name, weight)
    return module


def remove_weight_norm(module: M, name: str = "weight") -> M:
    """Undo `weight_norm`. The parameter keeps its present value."""
    return _remove(module, name, "weight_norm", _weight_normed, ("v", "g"))


def output_axis(module: Module, weight: Tensor, dim: int | None, n_power_iterations: int) -> int:
    if n_power_iterations < 1:
        raise ValueError(f"spectral_norm: n_power_iterations must be positive, not {n_power_iterations}")
    is_transposed = isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d)
    return one_axis("spectral_norm", int(is_transposed) if dim is None else dim, weight.ndim)


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return asarray(moveaxis(widen(weight), dim, 0)).reshape(weight.shape[dim], -1)


def random_directions(weight: Tensor, dim: int) -> list[Tensor]:
    """Where the power iteration starts, on the left and on the right."""
    draws = [random.normal(size=size, device=weight.device) for size in as_matrix(weight, dim).shape]
    return [asarray(normalize(each), weight.dtype) for each in draws]


@no_grad()
def iterate(matrix: Tensor, left: Tensor, right: Tensor, count: int, eps: float) -> None:
    """Move the vectors toward the first singular vectors, `left` first."""
    for _ in range(count):
        left[...] = normalize(matrix @ right, eps=eps)
        right[...] = normalize(matrix.T.conj() @ left, eps=eps)


def over_singular_value(weight: Tensor, left: Tensor, right: Tensor, dim: int) -> Tensor:
    return asarray(weight / (left.conj() * (as_matrix(weight, dim) @ right)).sum(), weight.dtype)


def _parts(module: Module, name: str) -> tuple[Tensor, Tensor, Tensor]:
    return getattr(module, f"{name}_orig"), getattr(module, f"{name}_u"), getattr(module, f"{name}_v")


def _spectrally_normed(module: Module, name: str, dim: int) -> Tensor:
    return over_singular_value(*_parts(module, name), dim)


def _before_forward(name: str, dim: int, count: int, eps: float, module: Module, args: Any) -> None:
    if module.training:
        weight, left, right = _parts(module, name)
        iterate(as_matrix(weight.detach(), dim).T.conj(), right, left, count, eps)


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Train the parameter as `weight_orig`, which is divided by an estimate of its largest singular value.

    Each call in training mode refines that estimate. `dim` is the axis of the outputs.
    """
    weight = _parameter("spectral_norm", module, name)
    dim = output_axis(module, weight, dim, n_power_iterations)
    for suffix, direction in zip("uv", random_directions(weight, dim)):
        module.register_buffer(f"{name}_{suffix}", direction)
    module.register_parameter(f"{name}_orig", weight)
    delattr(module, name)
    derive(module, name, Formula(_spectrally_normed, (dim,)))
    module.register_forward_pre_hook(partial(_before_forward, name, dim, n_power_iterations, eps))
    return module


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    """Undo `spectral_norm`. The parameter keeps its present value."""
    _remove(module, name, "spectral_norm", _spectrally_normed, ("orig", "u", "v"))
    for hook in module._hooks:
        if isinstance(call := hook[1], partial) and call.func is _before_forward and call.args[0] == name:
            RemovableHandle(module, hook).remove()
    return module
