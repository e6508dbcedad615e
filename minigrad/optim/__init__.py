"""Optimizers, with PyTorch's names, defaults and state."""

from ..core.exports import claim_names
from . import lr_scheduler
from .adam import Adam, AdamW
from .adaptive import Adagrad, RMSprop
from .grad_scaler import GradScaler
from .lbfgs import LBFGS
from .optimizer import Optimizer
from .sgd import SGD

__all__ = ["Optimizer", "SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "LBFGS", "GradScaler", "lr_scheduler"]

claim_names(globals())
