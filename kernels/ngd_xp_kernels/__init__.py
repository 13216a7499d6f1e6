"""Numba kernels behind ``ngd_xp``. Nothing here is public.

``rules`` holds constants and formulas and needs no Numba. ``activations``, ``tables``, ``entries``
and ``schur`` hold the scalar bodies: they allocate nothing and call only ``math``, so a CPU or a
CUDA driver can run them. ``cpu`` and ``gpu`` hold the drivers.

The rest is for the CPU alone. ``online`` drives the learning rules in ``examples``, ``natural`` and
``adaptive``. ``whitening`` is the online whitener, and ``sigmoids`` the activations over a table.
"""
