"""Statistical models whose Fisher matrix loses rank: their bounds, learning and selection."""

from ._arma import ARMA
from ._bayes import ConePosterior
from ._bounds import covariance_bound, standard_errors
from ._chart import Chart
from ._cone import Cone
from ._firing import NeuralFiring
from ._flow import flow, loss_hessian, mean_field
from ._learn import LearnResult, learn
from ._mixture import GaussianMixture
from ._model import Model
from ._perceptron import PerceptronModel
from ._population import PopulationCode
from ._selection import aic, mdl, sample_errors, training_error

__all__ = [
    "ARMA",
    "Chart",
    "Cone",
    "ConePosterior",
    "GaussianMixture",
    "LearnResult",
    "Model",
    "NeuralFiring",
    "PerceptronModel",
    "PopulationCode",
    "aic",
    "covariance_bound",
    "flow",
    "learn",
    "loss_hessian",
    "mdl",
    "mean_field",
    "sample_errors",
    "standard_errors",
    "training_error",
]
