"""The mean loss against a teacher, and the mean fields, from the Fisher matrix's integrals.

f − f* is itself a network: the units of both, with the output weights (a, −a*) and the bias c − c*.
Its output is linear in those, so it is Jv for the direction v that holds them and is zero in W and
b. With that network's G = E[JᵀΛJ], the loss is ½vᵀGv and its gradient is the student's rows of Gv.
"""

import functools
from typing import Any

from .._backend import Array, on_device
from .._fisher import fisher
from .._models import network_of, pull_back
from .._network import Parts, Perceptron
from ._field import field_at
from ._pair import Model, Pair


def _difference(student: Perceptron, teacher: Perceptron) -> Perceptron:
    """The network f − f*, on one flat batch axis and with every part trained."""
    xp, count, ours = student.backend.xp, student.layout.count, student.parts
    theirs = Parts(*(xp.broadcast_to(x, (count, *x.shape[1:])) for x in teacher.parts))
    pairs = ((ours.W, theirs.W), (ours.a, -theirs.a), (ours.b, theirs.b))
    W, a, b = (xp.concat(pair, axis=1) for pair in pairs)
    return Perceptron(W.mT, a, b, ours.c - theirs.c, activation=student.activation)


def loss_and_gradient(student: Model, teacher: Model, noise_std: Any = 1.0) -> tuple[Array, Array]:
    """½E‖(f − f*)/σ‖², (B,), and its gradient in the network's θ, (B, d), for a float64 pair."""
    backend, xp, m = student.backend, student.backend.xp, student.layout.m
    error = _difference(network_of(student), network_of(teacher))
    W, a, b, c = error.parts
    v = error.layout.join(backend, Parts(xp.zeros_like(W), a, xp.zeros_like(b), c))
    product = fisher(error, noise_std)._times(v[:, None, :])[:, 0, :]
    rows = Parts(**error.layout.split(backend, product))
    own = Parts(rows.W[:, :m, :], rows.a[:, :m, :], rows.b[:, :m], rows.c)
    return backend.at_least(backend.vecdot(v, product) / 2, 0.0), student.layout.join(backend, own)


def gradient_of(student: Model, teacher: Model, noise_std: Any = 1.0) -> Array:
    """v₁ in the student's own parameters, (B, d) or (B, k), for a float64 pair."""
    return pull_back(student, loss_and_gradient(student, teacher, noise_std)[1][:, None, :])[
        :, 0, :
    ]


@on_device
def population_loss(student: Model, teacher: Model) -> Array:
    """½E‖f(x) − f*(x)‖² for x ~ N(0, I): the mean loss on new examples, less the noise's share.

    Parameters
    ----------
    student : Perceptron or Reparametrized
        One network or a batch, with m units.
    teacher : Perceptron or Reparametrized
        One network, or a batch of the student's shape, with m* units. It has the student's
        inputs, outputs and activation.

    Returns
    -------
    array, (...)
        Never negative. The cost is that of `fisher` for m + m* units.

    Notes
    -----
    The loss is a difference of integrals, so its rounding is absolute: about 1e-15 times the sum of
    ‖aᵢ‖²E[φ(hᵢ)²] over both networks' units. A smaller loss is noise.

    Examples
    --------
    >>> import ngd_xp as ngd
    >>> student, teacher = (ngd.Perceptron([[w]], activation="relu") for w in (1.0, 3.0))
    >>> print(f"{population_loss(student, teacher):.6f}")
    1.000000
    """
    pair = Pair.checked(student, teacher)
    return pair.export(loss_and_gradient(pair.student, pair.teacher)[0])


@on_device
def mean_field(
    student: Model,
    teacher: Model,
    *,
    natural: bool = False,
    damping: Any = 0.0,
    noise_std: Any = 1.0,
) -> Array:
    """The mean gradient v₁ = ∇½E‖(f − f*)/σ‖², or the mean natural gradient v₂ = (G + λI)⁻¹v₁.

    With the defaults it is the gradient of `population_loss`. Learning moves along −v.

    Parameters
    ----------
    student, teacher : Perceptron or Reparametrized
        As for `population_loss`. A batch of students gives the field on a grid.
    natural : bool
        Whether to give v₂, with the student's Fisher matrix G.
    damping : float or array, (...)
        λ ≥ 0, for v₂ alone: a number, or one per student.
    noise_std : float or array, (p,)
        σ, in both v₁ and G: a number, or one per output.

    Returns
    -------
    array
        It has the shape of ``student.parameters``.

    Raises
    ------
    SingularFisherError
        For v₂, if G + λI is singular for any student.

    Examples
    --------
    >>> import numpy as np
    >>> from ngd_xp.dynamics import Angles
    >>> student, teacher = Angles([0.5, 2.0]), Angles([0, 3 * np.pi / 4])
    >>> mean_field(student, teacher).round(6)
    array([ 0.217175, -0.177719])
    >>> mean_field(student, teacher, natural=True).round(6)
    array([ 0.481978, -0.399957])
    """
    pair = Pair.checked(student, teacher)
    gradient = functools.partial(gradient_of, teacher=pair.teacher, noise_std=noise_std)
    return pair.export(field_at(pair.student, gradient, natural, damping, noise_std))
