"""Neural networks, with PyTorch's names, defaults and weight layouts."""

from ..exports import claim_classes
from . import functional
from .layers import Linear, ReLU, Sequential
from .module import Module, Parameter

__all__ = ["functional", "Module", "Parameter", "Sequential", "Linear", "ReLU"]

claim_classes(globals())
