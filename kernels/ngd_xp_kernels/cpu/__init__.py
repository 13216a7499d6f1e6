"""Drivers for NumPy arrays."""
