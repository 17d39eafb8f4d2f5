"""ONNX Runtime's Python interface, as a thin layer on `Session`."""
