"""Runs candidates: compiling, isolation, verification and the clock."""
