"""Quantized tensors and their products."""
