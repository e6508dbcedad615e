"""What the cases are made of."""

import operator
from collections.abc import Callable
from types import FunctionType
from typing import NamedTuple

import numpy as np

import minigrad as mg
import minigrad.nn.functional as F
from minigrad.tensors.spellings import Spellings

N = None  # a size that is 3, or 0 in the tests of empty inputs


class Data(NamedTuple):
    """An input that is drawn at random, in each type under test. A NumPy array in the table is a fixed input."""

    shape: tuple
    low: float = -3
    high: float = 3
    nan: bool = False
    ridge: float = 0  # added along the diagonal, which makes matrices well conditioned

    def draw(self, rng, dtype, form):
        """The form is "plain", "empty", "0-d", or the number for `N`."""
        count = {"plain": 3, "empty": 0}.get(form, form)
        shape = () if form == "0-d" else [count if size is N else size for size in self.shape]
        values = rng.uniform(self.low, self.high, shape)
        if self.ridge and len(shape) > 1:
            values += self.ridge * np.eye(*shape[-2:]) * np.arange(1, shape[-1] + 1)
        if np.dtype(dtype).kind == "c":
            values = np.asarray(values + 1j * rng.uniform(-1, 1, shape))
        elif np.dtype(dtype).kind != "f":
            return np.array(rng.random(shape) < 0.6 if dtype == "bool" else np.ceil(values), dtype)
        if self.nan:
            values.flat[1::5] = np.nan
        return values.astype(dtype)


class Case(NamedTuple):
    name: str
    function: Callable  # of tensors
    reference: Callable  # of arrays
    inputs: list
    kinds: str = "fi"  # the types that it takes: floats, integers, booleans
    differentiable: bool = True
    fixed_size: bool = True  # whether the result's size follows from the shapes of the float inputs, as vmap needs
    float_type: str | None = None  # of the result, where that does not follow from the inputs
    spellings: tuple = ()  # NumPy's function and the method, which must do the same on tensors
    calling: Callable | None = None  # makes the same call of another library's function

    def arrays(self, dtype="float64", form="plain"):
        rng = np.random.default_rng(0)
        return [x.draw(rng, dtype, form) if isinstance(x, Data) else x.copy() for x in self.inputs]


def _substitute(arguments, replace):
    return [
        replace(x) if isinstance(x, Data | np.ndarray) else _substitute(x, replace) if type(x) is list else x
        for x in arguments
    ]


def op(name, *arguments, ref=None, **options):
    """A call of the public function `name`. The reference is NumPy's function of that name, unless given."""
    flags = {flag: options.pop(flag) for flag in Case._field_defaults if flag in options}
    inputs = []
    _substitute(arguments, inputs.append)

    def calling(function):
        def call(*values):
            rest = iter(values)
            return function(*_substitute(arguments, lambda _: next(rest)), **options)

        return call

    find = operator.attrgetter(name)  # it may be "linalg.solve"
    ours = find(mg if hasattr(mg, name.split(".")[0]) else F)
    # The methods that PyTorch spells are compared with PyTorch, elsewhere.
    others = [None if ref else find(np), None if name in vars(Spellings) else getattr(mg.Tensor, name, None)]
    if inputs and arguments[0] is inputs[0]:
        flags["spellings"] = tuple(map(calling, filter(callable, others)))
    elif inputs and not ref:
        flags["spellings"] = (calling(others[0]),)
    shown = {key: value.__name__ if isinstance(value, FunctionType) else value for key, value in options.items()}
    label = " ".join([name, *[f"{key}={value}" for key, value in shown.items() if np.size(value) < 3]])
    return Case(label, calling(ours), calling(ref or find(np)), inputs, calling=calling, **flags)


def syntax(name, function, *inputs, **flags):
    """An expression that reads the same for tensors and for arrays."""
    return Case(name, function, function, list(inputs), **flags)


def dunder(name, *inputs, **flags):
    """An operator: plain, with a number on either side, and in place."""
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__", None)
    yield syntax(f"__{name}__", plain, *inputs, **flags)
    if len(inputs) == 2 and name != "matmul":
        flags["kinds"] = flags.get("kinds", "fi").replace("b", "")
        yield syntax(f"__{name}__ number", lambda x: plain(x, 2), inputs[0], **flags)
        yield syntax(f"__r{name}__ number", lambda x: plain(3, x), inputs[1], **flags)
    if in_place:
        flags["kinds"] = "f" if name == "truediv" else flags.get("kinds", "fi")
        yield syntax(f"__i{name}__", lambda a, b: in_place(a.copy(), b), *inputs, **flags)


X, ROW, COLUMN, CUBE = Data((N, 4)), Data((4,)), Data((N, 1)), Data((2, N, 4))
POSITIVE, POSITIVE_ROW, WITH_NAN = Data((N, 4), 0.5), Data((4,), 0.5), Data((N, 4), nan=True)
MASK, PICKS, LABELS = np.array([True, False, True, True]), np.array([3, 0, -1, 1, 3]), np.array([2, 0, 3])
ANY, FLOAT = {"kinds": "fib"}, {"kinds": "f"}
DISCRETE, BITS = {"kinds": "fib", "differentiable": False}, {"kinds": "ib", "differentiable": False}
SHIFT, MADE = {"kinds": "i", "differentiable": False}, {"kinds": "f", "differentiable": False}
AXES = [{}, {"axis": 1}, {"axis": (-1, 0)}, {"axis": -2, "keepdims": True}, {"keepdims": True}, {"axis": ()}]
ONE_AXIS = [{}, {"axis": 1}, {"axis": -3, "keepdims": True}, {"keepdims": True}]
SCANS = [{}, *[{"axis": 1, "exclusive": e, "reverse": r} for e in (False, True) for r in (False, True)]]
SORTS = [{}, {"axis": 0}, {"axis": None}, {"descending": True}, {"axis": -2, "descending": True}]
