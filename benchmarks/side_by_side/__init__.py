"""This library beside other ways to the natural gradient, and the paper's Table 1, measured."""
