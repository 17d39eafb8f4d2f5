"""Fusion and kernels for each kind of device."""
