"""The mixture-of-experts layer: the routing sort and the combine, around the grouped GEMMs."""
