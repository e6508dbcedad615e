"""`mg.Graph`: capture, editing, running, graph files and ONNX export."""
