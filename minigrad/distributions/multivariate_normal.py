"""The multivariate normal distribution."""

import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from .. import linalg, random
from ..core.sizes import same_shape
from ..ops.base.axes import ShapeLike, broadcast_shapes
from ..tensors.creation import asarray, eye
from ..tensors.functions import moveaxis
from ..tensors.tensor import Tensor
from . import constraints
from .distribution import Broadcast, Parametric
from .normal import LOG_ROOT_TWO_PI


def _by_columns(function: Callable[[Tensor, Tensor], Tensor], matrices: Tensor, vectors: Tensor) -> Tensor:
    """`function` of each matrix and vector. Axes that the matrices lack become columns, so that none is repeated."""
    extra = max(vectors.ndim + 1 - matrices.ndim, 0)
    columns = moveaxis(vectors.reshape(math.prod(vectors.shape[:extra]), *vectors.shape[extra:]), 0, -1)
    rows = moveaxis(function(matrices, columns), -1, 0)
    return rows.reshape(*vectors.shape[:extra], *rows.shape[1:])


def solved(root: Tensor, x: Tensor) -> Tensor:
    return linalg.solve_triangular(root, x[(None,) * (root.ndim - x.ndim)], lower=True)


class MultivariateNormal(Parametric):
    """The normal distribution of vectors. Give one of its covariance, the inverse of that, or its Cholesky factor."""

    arg_constraints: ClassVar = {
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.real_vector
    loc = Broadcast(1)
    _root: Tensor

    def __init__(
        self,
        loc: Any,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = {"covariance_matrix": covariance_matrix, "precision_matrix": precision_matrix, "scale_tril": scale_tril}
        if len(given := [name for name, matrix in forms.items() if matrix is not None]) != 1:
            raise ValueError(f"MultivariateNormal: give exactly one of {', '.join(forms)}")
        self._keep(loc=loc, _root=forms[name := given[0]])
        shape, matrix = vars(self)["loc"].shape, self._root
        if not shape or not same_shape(matrix.shape[-2:], shape[-1:] * 2):
            raise ValueError(
                f"MultivariateNormal: loc and {name} need shapes (..., n) and (..., n, n), "
                f"not {shape} and {matrix.shape}"
            )
        super().__init__(
            broadcast_shapes("MultivariateNormal", shape[:-1], matrix.shape[:-2]), shape[-1:], validate_args
        )
        if self._validate_args:  # factoring tells whether it is definite
            form = constraints.lower_cholesky if name == "scale_tril" else constraints.symmetric
            form._require(f"MultivariateNormal: {name}", matrix, finite=True)
        if name != "scale_tril":
            matrix = matrix.astype(self._dtype) / 2
            matrix = matrix + matrix.mT  # for a symmetric gradient
            if name == "covariance_matrix":
                self._root = linalg.cholesky(matrix)
            else:  # the inverse of an upper factor is a lower factor of the inverse
                self._root = solved(linalg.cholesky(matrix[..., ::-1, ::-1])[..., ::-1, ::-1].mT, self._identity())

    def _identity(self) -> Tensor:
        return eye(self.event_shape[0], dtype=self._dtype, device=self._device)

    def _factor(self) -> Tensor:
        """`scale_tril` before broadcasting. Its upper triangle gets no gradient, so that training keeps it zero."""
        return asarray(np.tril(self._root), self._dtype)

    @property
    def scale_tril(self) -> Tensor:
        """The lower Cholesky factor of the covariance."""
        return self._broadcast(self._factor(), 2)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance."""
        return self._broadcast((factor := self._factor()) @ factor.mT, 2)

    @property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        inverse = solved(self._factor(), self._identity())
        return self._broadcast(inverse.mT @ inverse, 2)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self._broadcast(self._factor().square().sum(-1), 1)

    def _log_volume(self) -> Tensor:
        return self._broadcast(self._factor().diagonal(0, -2, -1).log().sum(-1))

    def _squared_distance(self, x: Tensor) -> Tensor:
        return _by_columns(solved, self._factor(), x - self.loc).square().sum(-1)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        noise = random.normal(size=self._extended_shape(sample_shape), dtype=self._dtype, device=self._device)
        return self.loc + _by_columns(operator.matmul, self._factor(), noise)

    def log_prob(self, value: Any) -> Tensor:
        constant = self._log_volume() + self.event_shape[0] * LOG_ROOT_TWO_PI
        return self._squared_distance(self._value(value)) * -0.5 - constant

    def entropy(self) -> Tensor:
        return self._log_volume() + self.event_shape[0] * (0.5 + LOG_ROOT_TWO_PI)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(loc: {self.loc.shape}, scale_tril: {self._root.shape})"
