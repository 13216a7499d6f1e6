"""Drivers for arrays on a CUDA device."""
