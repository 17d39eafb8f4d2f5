"""The operators that ONNX Runtime's optimizer, quantizer and model builder write."""
