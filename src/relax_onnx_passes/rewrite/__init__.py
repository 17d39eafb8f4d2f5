"""The engine: what a rule is, how its pattern is matched, and the sweep that applies it."""
