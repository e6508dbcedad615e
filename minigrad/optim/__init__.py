"""Optimizers, with PyTorch's names, defaults and state."""

from ..exports import claim_classes
from .adam import Adam
from .optimizer import Optimizer
from .sgd import SGD

__all__ = ["Optimizer", "SGD", "Adam"]

claim_classes(globals())
