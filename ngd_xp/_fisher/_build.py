"""The public calls that build the Fisher matrix and the Cramér-Rao bound."""

from typing import Any

from .._backend import Array, on_device
from .._checks import Pending, as_number, as_positive
from .._inputs import Gaussian
from .._network import Perceptron, check_network
from .._operators import Fisher, Information, export
from .gaussian import gaussian_information
from .white import White


def _information(net: Perceptron, noise_std: Any, mean: Any, cov: Any) -> Information:
    check_network(net)
    pending = Pending(net.backend)
    noise_std = as_positive("noise_std", noise_std, pending, (net.layout.p,), "output")
    if mean is None and cov is None:
        return White.of(net, noise_std, pending)
    return gaussian_information(net, noise_std, Gaussian.checked(net, mean, cov, pending), pending)


@on_device
def fisher(net: Perceptron, noise_std: Any = 1.0, *, mean: Any = None, cov: Any = None) -> Fisher:
    """The Fisher information in one example, G = E[Jᵀ diag(σ⁻²) J] with J = ∂f/∂θ.

    The mean is over x ~ N(mean, cov) and takes no samples. It is exact for that input only.
    Building the operator costs O(nm²), and O(n³) more for a full `cov`.

    Parameters
    ----------
    net : Perceptron
        One network or a batch.
    noise_std : float or array, (p,)
        σ of the Gaussian noise on the output: a number, or one per output. Leave it at 1 for a
        step from ``net.gradient``, whose loss has no σ either.
    mean : float or array, (n,), optional
        The inputs' mean, shared by the batch. The default is zero.
    cov : float or array, (n,) or (n, n), optional
        One variance, one for each input, or a positive definite covariance, shared by the batch.
        The default is the identity.

    Returns
    -------
    Fisher
        An operator of shape (..., d, d).

    Examples
    --------
    >>> import ngd_xp as ngd
    >>> ngd.fisher(ngd.Perceptron([[1.0], [0.0]], activation="relu"), noise_std=0.5).to_dense()
    array([[2., 0.],
           [0., 2.]])
    >>> unit = ngd.Perceptron([[1.0], [0.0]], activation="relu")
    >>> ngd.fisher(unit, mean=[0.0, 3.0], cov=[4.0, 1.0]).diagonal()
    array([2., 5.])
    """
    return Fisher(_information(net, noise_std, mean, cov))


@on_device
def cramer_rao_bound(
    net: Perceptron,
    noise_std: Any = 1.0,
    n_samples: float = 1,
    *,
    mean: Any = None,
    cov: Any = None,
) -> Array:
    """Tr(G⁻¹)/n_samples: the least E‖θ̂ − θ‖² of any unbiased estimator, for a Gaussian input.

    Parameters
    ----------
    net : Perceptron
        The true network, or a batch.
    noise_std : float or array, (p,)
        σ of the output noise: a number, or one per output.
    n_samples : float
        The number of examples.
    mean, cov : float or array, optional
        The inputs' mean and covariance, as for `fisher`. The default is N(0, I).

    Returns
    -------
    array, (...)
        A mean square. The cost is O(nm² + r³m³) with r = min(n, m), and O(n³) more for a full
        `cov`.

    Raises
    ------
    SingularFisherError
        Where the parameters cannot be identified, so that no finite bound exists.

    Examples
    --------
    >>> import ngd_xp as ngd
    >>> teacher = ngd.Perceptron([[1.0], [0.0], [0.0]], activation="relu")
    >>> print(f"{ngd.cramer_rao_bound(teacher, noise_std=0.1, n_samples=100):.6f}")
    0.000600
    >>> print(f"{ngd.cramer_rao_bound(teacher, 0.1, 100, cov=4.0):.6f}")
    0.000150
    """
    n_samples = as_number("n_samples", n_samples)
    return export(net, _information(net, noise_std, mean, cov).inverse().trace() / n_samples)
