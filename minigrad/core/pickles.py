"""The migration for pickles of commit 6f922f7. They name public paths only, except for these two classes."""

import sys
from types import ModuleType

from .quantized import QParams
from .stash import Stash


def accept_old_pickles() -> None:
    """Register the old module paths in `sys.modules`, where `pickle` looks, each with its one class."""
    for path, kind in {"minigrad.coded": QParams, "minigrad.safeguards": Stash}.items():
        setattr(sys.modules.setdefault(path, ModuleType(path)), kind.__name__, kind)
