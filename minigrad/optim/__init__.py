"""Optimizers, with PyTorch's names, defaults and state."""

from ..core.exports import claim_names
from . import lr_scheduler, swa_utils
from .adam import Adam, AdamW
from .adam_variants import Adamax, NAdam, RAdam, SparseAdam
from .adaptive import Adadelta, Adagrad, RMSprop
from .grad_scaler import GradScaler
from .lbfgs import LBFGS
from .muon import Muon
from .optimizer import Optimizer
from .sgd import SGD

__all__ = ["Optimizer", "SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "LBFGS", "GradScaler", "lr_scheduler"]
__all__ += ["RAdam", "NAdam", "Adamax", "SparseAdam", "Adadelta", "Muon", "swa_utils"]

claim_names(globals())
