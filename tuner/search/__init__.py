"""Finds the fastest config: the sweep, its samplers, and replay of recorded spaces."""
