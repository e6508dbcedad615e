"""Layers and losses as functions."""

from ..autograd.public import public
from ..ops import arithmetic, product, transcendental
from ..ops import softmax as _softmax
from . import losses

__all__ = ["linear", "relu", "sigmoid", "tanh", "softmax", "log_softmax", "cross_entropy"]

linear = public(product.linear)
relu = public(arithmetic.relu)
sigmoid = public(transcendental.sigmoid)
tanh = public(transcendental.tanh)
softmax = public(_softmax.softmax)
log_softmax = public(_softmax.log_softmax)
cross_entropy = public(losses.cross_entropy)
