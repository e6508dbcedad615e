"""`project=`: the function is checked after the projection, so that every step stays on the manifold."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from ...core.op import Array
from ..frameworks.base import Framework, Slot
from ..numerics.subject import Layout, epsilon, join, norm, only

Projection: TypeAlias = Callable[[Any], Any]
Project: TypeAlias = Projection | Mapping[str, Projection] | None


def projections(project: Project, arrays: dict[str, Array], framework: Framework) -> dict[str, Projection]:
    """The projection for each of these inputs that has one. A lone one is for those on its manifold, or the first."""

    def is_kept(projection: Projection, array: Array) -> bool:
        with suppress(Exception):
            moved = framework.to_numpy(projection(framework.from_numpy(array, Slot(""))))
            before, after = join([array]), join([moved])
            return bool(norm(after - before) <= epsilon(moved.dtype) ** 0.5 * norm(before))
        return False

    if callable(project):
        return dict.fromkeys([name for name, x in arrays.items() if is_kept(project, x)] or list(arrays)[:1], project)
    if not isinstance(project, Mapping | None):
        raise TypeError(f"gradcheck: project must be a function, or a dict of them by input, not {project!r}")
    if unknown := [name for name in project or () if name not in arrays]:
        raise ValueError(f"gradcheck: project names {unknown[0]!r}, but the checked arguments are {list(arrays)}")
    return dict(project or {})


def pulled_through(projection: Projection, x: Array, gradient: Array) -> Array:
    """The VJP of a projection in NumPy, which has no rule, by central differences."""
    wide = Layout([x.astype(np.result_type(np.float64, x.real.dtype if x.dtype.kind == "V" else x.dtype))], [""])
    steps, weights = np.full_like(wide.values, 1e-6 * (np.max(abs(wide.values), initial=0) or 1)), wide.join([gradient])

    def weighted(values: Array) -> float:
        return float(wide.join([np.asarray(projection(*wide.split(values)))]) @ weights)

    moves: Sequence[Array] = (only(steps, at) for at in range(steps.size))  # type: ignore[assignment]
    return wide.split(np.array([weighted(wide.values + h) - weighted(wide.values - h) for h in moves]) / (2 * steps))[0]
