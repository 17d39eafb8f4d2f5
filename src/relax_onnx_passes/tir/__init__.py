"""Scalar formulas and loops, from which rules and targets write their kernels."""
