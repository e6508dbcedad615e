"""Export to ONNX: `translation` applies the rules of `elementwise`, `arrays` and `layers`; `model` writes the file."""

from ...core.graph import Graph
from ...files.streams import File, write_all


def export(graph: Graph, file: File) -> None:
    """Write what the outputs need as an ONNX model, or raise and write nothing."""
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise ImportError("to_onnx needs the onnx package: pip install onnx", name="onnx") from error
    from .model import serialized
    from .translation import translated

    if not graph.outputs:
        raise ValueError("to_onnx: the graph has no outputs; give it one with add_output")
    write_all(file, [serialized(graph, translated(graph))])
