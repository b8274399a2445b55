"""The sort and the combine in CuTe DSL."""
