"""Scalar bodies of the activations, the tables, the core and its factor."""
