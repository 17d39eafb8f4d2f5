"""Building one Relax function: its bindings, its symbolic dims and its run-time checks."""
