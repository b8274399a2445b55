"""Ties to other libraries, each of which is an optional dependency."""
