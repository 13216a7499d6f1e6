"""The laws of the inputs, and the affine change of variables that whitens them."""

from ._table import WhiteInputs, average, column_means, emphasised, greatest_size, whiten

__all__ = ["WhiteInputs", "average", "column_means", "emphasised", "greatest_size", "whiten"]
