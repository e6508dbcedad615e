"""Layers and losses as functions."""

from ..autograd.public import public
from ..ops import arithmetic, norms, product, transcendental
from ..ops import softmax as _softmax
from . import losses

__all__ = [
    "linear",
    "relu",
    "sigmoid",
    "tanh",
    "softmax",
    "log_softmax",
    "l2_normalization",
    "instance_norm",
    "cross_entropy",
]

linear = public(product.linear)
relu = public(arithmetic.relu)
sigmoid = public(transcendental.sigmoid)
tanh = public(transcendental.tanh)
softmax = public(_softmax.softmax)
log_softmax = public(_softmax.log_softmax)
l2_normalization = public(norms.l2_normalization)
instance_norm = public(norms.instance_norm)
cross_entropy = public(losses.cross_entropy)
