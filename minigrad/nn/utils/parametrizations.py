"""Weight norm and spectral norm as parametrizations, with PyTorch's newer keys."""

from typing import TypeVar

from ...ops.linalg.norms import normalize
from ...tensors.creation import asarray
from ...tensors.tensor import Tensor
from ..module import Module
from . import weight_norms
from .parametrize import register_parametrization

__all__ = ["weight_norm", "spectral_norm"]

M = TypeVar("M", bound=Module)

_FIRST_ITERATIONS = 15


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_norms.with_magnitudes(weight_g, weight_v, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return weight_norms.magnitudes(weight, self.dim), weight


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train the tensor as a magnitude `original0` for each slice along `dim`, and a direction `original1`.

    The module also loads the keys of `nn.utils.weight_norm`.
    """
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    older = {f"{name}_{suffix}": f"parametrizations.{name}.original{at}" for at, suffix in enumerate("gv")}
    module._former_keys = {**module._former_keys, **older}
    return module


class _SpectralNorm(Module):
    _u: Tensor
    _v: Tensor

    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        super().__init__()
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            for name, direction in zip(("_u", "_v"), weight_norms.random_directions(weight, dim)):
                self.register_buffer(name, direction)
            self._iterate(weight, _FIRST_ITERATIONS)

    def _iterate(self, weight: Tensor, count: int) -> None:
        weight_norms.iterate(weight_norms.as_matrix(weight.detach(), self.dim), self._u, self._v, count, self.eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return asarray(normalize(weight, eps=self.eps))
        if self.training:
            self._iterate(weight, self.n_power_iterations)
        return weight_norms.over_singular_value(weight, self._u, self._v, self.dim)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divide the tensor by an estimate of its largest singular value, which each use in training mode refines.

    `dim` is the axis of the outputs.
    """
    if not isinstance(weight := getattr(module, name, None), Tensor):
        raise ValueError(f"spectral_norm: this {type(module).__name__} has no parameter or buffer {name!r}")
    dim = weight_norms.output_axis(module, weight, dim, n_power_iterations)
    return register_parametrization(module, name, _SpectralNorm(weight, n_power_iterations, dim, eps))
