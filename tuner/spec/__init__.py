"""Declarations in plain Python: what an operator, a problem, a config and a device are."""
