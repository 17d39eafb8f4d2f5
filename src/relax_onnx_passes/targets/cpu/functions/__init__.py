"""Elementwise functions, in forms that vectorize."""
