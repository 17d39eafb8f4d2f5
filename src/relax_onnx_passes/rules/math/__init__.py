"""Arithmetic, elementary functions, reductions, products and random numbers."""
