"""minigrad: autograd on NumPy, with training steps compiled to native code."""

import os as _os
import typing as _typing
from importlib import import_module as _import_module
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi
from types import ModuleType as _ModuleType

import numpy as _np

from . import linalg as linalg
from . import random as random
from .autograd.modes import enable_grad as enable_grad
from .autograd.modes import inference_mode as inference_mode
from .autograd.modes import is_grad_enabled as is_grad_enabled
from .autograd.modes import no_grad as no_grad
from .autograd.modes import set_grad_enabled as set_grad_enabled
from .autograd.trace import Trace as _Trace
from .core.dtypes import bfloat16 as _bfloat16
from .core.dtypes import set_default_dtype as set_default_dtype
from .core.errors import AxisError as AxisError
from .core.errors import FileFormatError as FileFormatError
from .core.errors import GradientError as GradientError
from .core.errors import JitError as JitError
from .core.errors import JitWarning as JitWarning
from .core.exports import claim_names as _claim_names
from .core.exports import no_such_name as _no_such_name
from .core.op import Op as Op
from .core.pickles import accept_old_pickles as _accept_old_pickles
from .core.version import VERSION as _VERSION
from .ops.arrays.sorting import FlatSelection as FlatSelection
from .ops.arrays.sorting import Selection as Selection
from .tensors.aliases import *  # noqa: F403
from .tensors.aliases import _grad, _variable
from .tensors.autocast import autocast as autocast
from .tensors.creation import get_default_dtype as get_default_dtype
from .tensors.einops import register_with_einops as _register_with_einops
from .tensors.functions import *  # noqa: F403
from .tensors.gradients import gradients as gradients
from .tensors.non_finite import check_non_finite as check_non_finite
from .tensors.tensor import Tensor as Tensor

__version__ = _VERSION

newaxis = None

Tensor._random = random
vars(_import_module(".autograd", __name__)).update(grad=_grad, Variable=_variable)  # where PyTorch has them
Tensor._array_api = staticmethod(lambda: _import_module(".array_api", __name__))
_Trace.run_if_closed = staticmethod(
    lambda *arguments: _import_module(".compiler.frontend.whole.lines", __name__).run_if_closed(*arguments)
)
_Trace.inlined = staticmethod(lambda *arguments: _import_module(".transforms.inline", __name__).inlined(*arguments))
_Trace.is_inline = staticmethod(lambda *arguments: _import_module(".transforms.inline", __name__).is_inline(*arguments))

if "MPI_LOCALNRANKS" in _os.environ:  # under MPICH's launcher, an error from here on must end the other ranks
    _import_module(".distributed", __name__)

# These load on first use, to keep `import minigrad` quick.
if _typing.TYPE_CHECKING:
    from . import array_api as array_api
    from . import data as data
    from . import distributed as distributed
    from . import distributions as distributions
    from . import fft as fft
    from . import nn as nn
    from . import optim as optim
    from . import stats as stats
    from . import testing as testing
    from . import tree as tree
    from . import utils as utils
    from .array_api.inspection import finfo as finfo
    from .array_api.inspection import iinfo as iinfo
    from .compiler.cpu.cores import get_num_threads as get_num_threads
    from .compiler.cpu.cores import set_num_threads as set_num_threads
    from .compiler.frontend.dispatch import jit as jit
    from .files.loading import load as load
    from .files.trees import save as save
    from .graph.editing import Graph as Graph
    from .inspection.anomaly import detect_anomaly as detect_anomaly
    from .inspection.drawing import to_dot as to_dot
    from .inspection.profiler import profile as profile
    from .inspection.summaries import summary as summary
    from .nn.substitution import functional_call as functional_call
    from .testing.checker import gradcheck as gradcheck
    from .testing.checker import numeric_gradient as numeric_gradient
    from .transforms.checkpoint import checkpoint as checkpoint
    from .transforms.control.flow import cond as cond
    from .transforms.control.flow import scan as scan
    from .transforms.control.flow import while_loop as while_loop
    from .transforms.derivatives import grad as grad
    from .transforms.derivatives import value_and_grad as value_and_grad
    from .transforms.derivatives import vjp as vjp
    from .transforms.forward import jvp as jvp
    from .transforms.jacobians import hessian as hessian
    from .transforms.jacobians import jacobian as jacobian
    from .transforms.vmap import vmap as vmap

    bfloat16: _np.dtype[_np.generic]
else:
    _SUBMODULES = ["array_api", "data", "distributed", "distributions", "fft", "nn", "optim", "stats", "testing"]
    _SUBMODULES += ["tree"]
    _HOMES = {
        "jit": "compiler.frontend.dispatch",
        "get_num_threads": "compiler.cpu.cores",
        "set_num_threads": "compiler.cpu.cores",
        "Graph": "graph.editing",
        "load": "files.loading",
        "save": "files.trees",
        "detect_anomaly": "inspection.anomaly",
        "to_dot": "inspection.drawing",
        "profile": "inspection.profiler",
        "summary": "inspection.summaries",
        "functional_call": "nn.substitution",
        "gradcheck": "testing.checker",
        "numeric_gradient": "testing.checker",
        "checkpoint": "transforms.checkpoint",
        "vmap": "transforms.vmap",
        **dict.fromkeys(["scan", "while_loop", "cond"], "transforms.control.flow"),
        **dict.fromkeys(["grad", "value_and_grad", "vjp"], "transforms.derivatives"),
        **dict.fromkeys(["hessian", "jacobian"], "transforms.jacobians"),
        **dict.fromkeys(["finfo", "iinfo"], "array_api.inspection"),
        "jvp": "transforms.forward",
    }
    # Type checkers could not follow this; they know the public names by `import name as name`.
    __all__ = [name for name, item in globals().items() if name[0] != "_" and not isinstance(item, _ModuleType)]
    __all__ += ["linalg", "random", "bfloat16", *_SUBMODULES, *_HOMES]

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES or name == "utils":
            return _import_module(f".{name}", __name__)
        if name in _HOMES:
            globals()[name] = getattr(_import_module(f".{_HOMES[name]}", __name__), name)
            _claim_names(globals())
            return globals()[name]
        if name == "bfloat16":
            return globals().setdefault(name, _bfloat16())
        raise _no_such_name(__name__, name)

    def __dir__() -> list[str]:
        return __all__


_claim_names(globals())
_accept_old_pickles()
_register_with_einops()

# Not in `__all__`, or `from minigrad import *` would hide Python's.
float, int = _np.dtype("float32"), _np.dtype("int32")
