"""Numba kernels behind ``ngd_xp``. Nothing here is public.

``rules`` holds constants and formulas and needs no Numba. ``activations``, ``tables``, ``entries``
and ``schur`` hold the scalar bodies: they allocate nothing and call only ``math``, so a CPU or a
CUDA driver can run them. ``cpu`` and ``gpu`` hold the drivers.
"""
