"""What a type checker infers in a user's script. `make lint` runs mypy on it, and test_packaging.py on an install.

A `type: ignore` here marks a mistake that must be caught, since strict mypy reports those that are not needed.
"""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import Tensor, nn


def functions(x: Tensor) -> None:
    assert_type(mg.tensor([1.0]), Tensor)
    assert_type(mg.zeros((2, 3), mg.bfloat16), Tensor)
    assert_type(mg.sin(np.ones(3)), Tensor)
    assert_type(mg.einsum("ij,jk", x, x), Tensor)
    assert_type(mg.topk(x, 2).indices, Tensor)
    assert_type(mg.split(x, 2), list[Tensor])
    assert_type(mg.nonzero(x), tuple[Tensor, ...])
    assert_type(mg.random.normal(size=3), Tensor)
    assert_type(mg.linalg.solve(x, x), Tensor)
    assert_type(mg.linalg.eigh(x).eigenvalues, Tensor)
    assert_type(mg.linalg.slogdet(x).sign, Tensor)
    assert_type(F.cross_entropy(F.gelu(x), x), Tensor)
    assert_type(F.max_pool2d(F.conv2d(x, x), 2), Tensor)
    F.conv3d(x, x, strides=2)  # type: ignore[call-arg]
    F.avg_pool2d(x, 2, ceil_mode="yes")  # type: ignore[arg-type]
    mg.sum(x, along=0)  # type: ignore[call-overload]
    mg.cdist(x, x)  # type: ignore[attr-defined]


def methods_and_operators(x: Tensor) -> None:
    assert_type(x.sum(axis=0).reshape(1, -1).T.detach().to("cpu"), Tensor)
    assert_type(x.sort().values, Tensor)
    assert_type(x.grad, Tensor | None)
    assert_type(-(1 - x) @ x[0] ** 2, Tensor)
    assert_type((x > 0) & ~(x < 1), Tensor)
    assert_type(x == x, Tensor)
    assert_type(next(iter(x)), Tensor)
    x.mean(keep=True)  # type: ignore[call-overload]
    x.stride(0)  # type: ignore[attr-defined]


def spellings_of_pytorch(x: Tensor) -> None:
    assert_type(x.view(x.size(0), -1).unsqueeze(1).float().softmax(dim=1).mean(1, keepdim=True), Tensor)
    assert_type(x.clone().add_(x, alpha=2).mul_(2).masked_fill_(x > 0, 0).zero_().data, Tensor)
    assert_type(x.size(), tuple[int, ...])
    assert_type(x.size + x.numel(), int)
    assert_type(x.max(1), Tensor)
    assert_type(x.max(dim=1).indices, Tensor)
    assert_type(x.topk(2, largest=False).values, Tensor)
    assert_type(x.chunk(2, dim=1), tuple[Tensor, ...])
    assert_type(mg.max(x, dim=1).values, Tensor)
    assert_type(mg.cat([x, mg.zeros(2, 3), mg.randn(2, 3, dtype=mg.float)], dim=1), Tensor)
    assert_type(mg.unsqueeze(x, 0), Tensor)
    assert_type(nn.Softmax(dim=1).double()(F.softmax(x, dim=1)), Tensor)
    x.unsqueeze("0")  # type: ignore[arg-type]


class Pair(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x: Tensor) -> tuple[Tensor, int]:
        return self.linear(x), 1


def layers(x: Tensor) -> None:
    assert_type(Pair().eval()(x), tuple[Tensor, int])
    assert_type(Pair().linear.weight, nn.Parameter)
    assert_type(Pair().linear.bias, nn.Parameter | None)
    assert_type(next(Pair().parameters()), nn.Parameter)
    assert_type(nn.Conv2d(1, 1, 1).weight * 2, Tensor)
    assert_type(nn.Embedding(2, 2).weight, nn.Parameter)
    assert_type(nn.LSTM(2, 2).weight_ih_l0, nn.Parameter)
    assert_type(nn.LSTM(2, 2)(x)[0], Tensor)
    assert_type(nn.Sequential(nn.Linear(2, 2))(x), Tensor)
    assert_type(nn.MSELoss()(nn.GELU()(x), x), Tensor)


@mg.jit
def step(x: Tensor, scale: float = 1.0) -> Tensor:
    return x * scale


@mg.jit(strict=True)
@mg.no_grad()
def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
    return x, x


def wrapped_functions(x: Tensor) -> None:
    assert_type(step(x, scale=2.0), Tensor)
    assert_type(step.explain(), str)
    assert_type(evaluate(x), tuple[Tensor, Tensor])
    assert_type(mg.checkpoint(step, x), Tensor)
    step(x, "2")  # type: ignore[arg-type]


def names_that_load_on_first_use(x: Tensor) -> None:
    assert_type(mg.nn.Linear(2, 2)(x), Tensor)
    assert_type(mg.optim.Adam([x]).state_dict(), dict[str, Any])
    assert_type(mg.data.TensorDataset(x)[0], tuple[Tensor, ...])
    assert_type(mg.array_api.sin(x), Tensor)
    assert_type(mg.Graph.trace(step, x).inputs["x"], Tensor)
    assert_type(mg.jit(mg.Graph())(x)["y"], NDArray[Any])
    assert_type(mg.gradcheck(step, x).resolution, float)
    assert_type(mg.summary(Pair(), x).total, int)
    assert_type(mg.get_num_threads(), int)
