"""Probability distributions, with the names and arguments of `torch.distributions`. They draw from `mg.random`."""

from ..core.exports import claim_names
from . import constraints
from .bernoulli import Bernoulli
from .beta import Beta
from .categorical import Categorical
from .dirichlet import Dirichlet
from .distribution import Distribution
from .exponential import Exponential
from .gamma import Gamma
from .independent import Independent
from .kl import kl_divergence, register_kl
from .laplace import Laplace
from .log_normal import LogNormal
from .mixture_same_family import MixtureSameFamily
from .multivariate_normal import MultivariateNormal
from .normal import Normal
from .poisson import Poisson
from .student_t import StudentT
from .transformed_distribution import TransformedDistribution
from .transforms import (
    AbsTransform,
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    IndependentTransform,
    LowerCholeskyTransform,
    PowerTransform,
    ReshapeTransform,
    SigmoidTransform,
    SoftmaxTransform,
    SoftplusTransform,
    StickBreakingTransform,
    TanhTransform,
    Transform,
)
from .uniform import Uniform

__all__ = [
    "constraints", "Distribution", "Normal", "LogNormal", "Uniform", "Exponential", "Laplace", "StudentT", "Gamma",
    "Beta", "Dirichlet", "Bernoulli", "Categorical", "Poisson", "MultivariateNormal", "Independent",
    "MixtureSameFamily", "TransformedDistribution", "kl_divergence", "register_kl", "Transform", "AbsTransform",
    "AffineTransform", "ComposeTransform", "ExpTransform", "IndependentTransform", "LowerCholeskyTransform",
    "PowerTransform", "ReshapeTransform", "SigmoidTransform", "SoftmaxTransform", "SoftplusTransform",
    "StickBreakingTransform", "TanhTransform",
]  # fmt: skip

claim_names(globals())
