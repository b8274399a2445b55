"""The row operators in CuTe DSL, and the host code that launches them."""
