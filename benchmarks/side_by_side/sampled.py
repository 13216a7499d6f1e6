"""curvlinops' two answers, from samples of the input. This module needs PyTorch and curvlinops.

curvlinops takes the curvature of the mean of (f − z)², which is 2G. So it gets the system
(2G + 2λI)δ = 2g. The parameters are listed as θ is: W unit by unit, then a, then b.
"""

import numpy as np
import torch
from curvlinops import (
    CGInverseLinearOperator,
    GGNLinearOperator,
    KFACInverseLinearOperator,
    KFACLinearOperator,
)
from curvlinops.examples import IdentityLinearOperator

from .problem import DAMPING

BATCH_ROWS = 2_000
CG_TOLERANCE = 1e-2  # on the residual; a smaller one costs time, and the sampling error remains


def empirical_risk(net, samples):
    """The model, loss, parameters and batches, as curvlinops' operators take them."""
    n, m = net.W.shape
    hidden, output = torch.nn.Linear(n, m), torch.nn.Linear(m, 1, bias=False)
    parameters = [
        torch.nn.Parameter(torch.from_numpy(np.array(part, order="C")))
        for part in (net.W.T, net.a[None], net.b)
    ]
    hidden.weight, output.weight, hidden.bias = parameters
    model = torch.nn.Sequential(hidden, torch.nn.Tanh(), output)
    x = torch.from_numpy(np.random.default_rng(1).standard_normal((samples, n)))
    with torch.no_grad():
        batches = [(rows, model(rows)) for rows in x.split(BATCH_ROWS)]
    return model, torch.nn.MSELoss(), parameters, batches


def _options(risk):
    """These spare curvlinops its extra passes over the data."""
    return {"check_deterministic": False, "num_data": sum(len(x) for x, _ in risk[-1])}


def _kfac_inverse(risk):
    # Type 2 samples no targets. Exact damping adds λI to the product, and not to its factors.
    curvature = KFACLinearOperator(
        *risk,
        fisher_type="type-2",
        separate_weight_and_bias=False,
        num_per_example_loss_terms=1,
        **_options(risk),
    )
    return KFACInverseLinearOperator(curvature, damping=2 * DAMPING, use_exact_damping=True)


def kfac_solve(risk, g):
    return (_kfac_inverse(risk) @ torch.from_numpy(2 * g)).numpy()


def gauss_newton_solve(risk, g):
    """CG, with K-FAC as its preconditioner. Each step is a pass over the samples."""
    curvature = GGNLinearOperator(*risk, **_options(risk))
    shapes = [tuple(parameter.shape) for parameter in risk[2]]
    identity = IdentityLinearOperator(shapes, curvature.device, curvature.dtype)
    inverse = CGInverseLinearOperator(
        curvature + 2 * DAMPING * identity,
        tolerance=CG_TOLERANCE,
        preconditioner=_kfac_inverse(risk).__matmul__,
    )
    return (inverse @ torch.from_numpy(2 * g)).numpy()
