"""The results as Markdown, with a verdict on each target."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from .contenders import OURS
from .runner import Figures
from .worker import CannotRun

VERDICT = ["Target", "Verdict"]


class Report:
    def __init__(self) -> None:
        self.met = self.missed = 0
        self.speed_ups: dict[str, dict[str, tuple[float, float]]] = {}  # each with its target, by the chart's panel
        self.failures: dict[str, bool] = {}  # whether it was ours

    def note_failures(self, work: str, figures: Figures) -> Figures:
        for name, figure in figures.items():
            if isinstance(figure, CannotRun):
                self.failures[f"{name} could not run {work}: {' '.join(str(figure).split()):.400}"] = name in OURS
        return figures

    def judge(
        self, ratio: float | None, target: float, *, at_most: bool = False, absent: Sequence[str] = ()
    ) -> list[str]:
        """The cells for a ratio, its target and the verdict. `absent` are peers that it should have been against."""
        bound = f"{'≤' if at_most else '≥'} {target:g}x"
        if ratio is None:
            return ["-", bound, "not measured"]
        if not (ratio <= target if at_most else ratio >= target):
            self.missed += 1
            return [f"{ratio:.2f}x", bound, "**missed**"]
        self.met += 1
        return [f"{ratio:.2f}x", bound, f"met, without {' and '.join(absent)}" if absent else "met"]

    def plot(self, panel: str, name: str, speed_up: float | None, target: float) -> None:
        if speed_up:
            self.speed_ups.setdefault(panel, {})[name] = speed_up, target

    def summary(self) -> str:
        return "\n\n".join([*self.failures, f"Targets met: {self.met} of the {self.met + self.missed} measured."])


def ratio(above: object, below: object) -> float | None:
    return above / below if isinstance(above, float) and isinstance(below, float) else None


def mean(ratios: Iterable[float | None]) -> float | None:
    """The geometric mean, if all were measured."""
    return geometric_mean(ratios) if all(ratios := list(ratios)) else None


def fastest(times: Figures, names: Iterable[str]) -> str | None:
    return min([name for name in names if isinstance(times.get(name), float)], key=times.get, default=None)


def times_as_fast(speed_up: float | None) -> str:
    return f"{speed_up:.2f}x" if speed_up else "-"


def milliseconds(seconds: float | CannotRun | None) -> str:
    return _cell(seconds, 1e3)


def microseconds(seconds: float | CannotRun | None) -> str:
    return _cell(seconds, 1e6)


def megabytes(size: float | CannotRun | None) -> str:
    return _cell(size, 1e-6)


def _cell(figure: float | CannotRun | None, scale: float) -> str:
    if not isinstance(figure, float):
        return "-" if figure is None else "cannot run"
    figure *= scale
    return f"{figure:.{3 if figure < 1 else 2 if figure < 10 else 1 if figure < 100 else 0}f}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
