"""The built-in activations at one point. They stand in `spec`, beside their kinds."""

from numba.extending import register_jitable

from .. import spec

hermite = register_jitable(spec.hermite)
activate = register_jitable(spec.activate)
