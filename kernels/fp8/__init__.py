"""Block-scaled FP8: the format, and the operator that quantises activations to it."""
