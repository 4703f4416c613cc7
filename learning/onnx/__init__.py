"""A task's network as an ONNX graph, and its description."""
