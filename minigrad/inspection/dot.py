"""Writing Graphviz's DOT language."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

_STYLES = {
    "op": "",
    "constant": ", style=dashed",
    "input": ', style=filled, fillcolor="#d6e6f5"',
    "output": ', style=filled, fillcolor="#d9efd3"',
}
_WIDTH, _HEIGHT = 80, 12  # of a label, in characters; older versions of Graphviz refuse strings over 16 kB


class Box(NamedTuple):
    """A node of a drawing."""

    lines: Sequence[str]
    role: Literal["op", "constant", "input", "output"]


class Arrow(NamedTuple):
    """An edge, between boxes at these positions."""

    start: int
    end: int
    label: str


def write(boxes: Iterable[Box], arrows: Iterable[Arrow]) -> str:
    """The text of a directed graph. Any text is safe in a label."""
    lines = ['node [shape=box, fontname="Helvetica"]', 'edge [fontname="Helvetica", fontsize=10]']
    lines += [f"n{index} [label={_label(box.lines)}{_STYLES[box.role]}]" for index, box in enumerate(boxes)]
    lines += [f"n{start} -> n{end} [label={_label([label])}]" for start, end, label in arrows]
    return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _label(lines: Sequence[str]) -> str:
    return '"' + r"\n".join(map(_escaped, lines[:_HEIGHT])) + '"'


def _escaped(text: str) -> str:
    """Text made safe for a label, where Graphviz expands backslashes and HTML entities and takes only valid UTF-8."""
    text = text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
