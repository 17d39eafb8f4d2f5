"""Operators that stay whole, until a back end or their own formula says how to compute them."""
