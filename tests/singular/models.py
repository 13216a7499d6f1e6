"""Models and points that the tests share."""

import numpy as np
from scipy.special import gammaln

import ngd_xp as ngd
from ngd_xp import singular as sg

Z = np.linspace(-8, 8, 161)
FIRING = np.array([-1, -0.5, 0.2, 0.8, -0.4, 0.3, 1.2])
MIXTURE = sg.GaussianMixture(2)


def erf_units(m):
    return sg.PerceptronModel(ngd.Perceptron(np.ones((2, m)), np.ones(m), activation="erf"))


class Poisson(sg.Model):
    """The least that a user must write."""

    names, bounds = ("rate",), {"rate": (0, np.inf)}

    def sample(self, theta, n, rng):
        return rng.poisson(theta[0], n)

    def log_prob(self, theta, data):
        return data * np.log(theta[0]) - theta[0] - gammaln(data + 1)

    def quadrature(self, theta):
        counts = np.arange(80.0)
        return counts, np.exp(self.log_prob(theta, counts))


class Normal(sg.Model):
    """A user's model with a formula for everything, which raises outside its domain."""

    names = ("mean", "scale")

    def sample(self, theta, n, rng):
        return rng.normal(*theta, n)

    def log_prob(self, theta, data):
        if theta[1] <= 0:
            raise ValueError("scale must be positive.")
        return -(((data - theta[0]) / theta[1]) ** 2) / 2 - np.log(theta[1] * np.sqrt(2 * np.pi))

    def score(self, theta, data):
        z = (data - theta[0]) / theta[1]
        return np.column_stack([z, z * z - 1]) / theta[1]

    def fisher(self, theta):
        return np.diag([1, 2]) / theta[1] ** 2

    def kl(self, truth, theta):
        square = ((truth[0] - theta[0]) ** 2 + truth[1] ** 2) / theta[1] ** 2
        return np.log(theta[1] / truth[1]) + (square - 1) / 2

    def kl_grad(self, truth, theta):
        gap, scale = theta[0] - truth[0], theta[1]
        return [gap / scale**2, 1 / scale - (gap**2 + truth[1] ** 2) / scale**3]


def log_scale(jacobian=lambda a: np.diag([1, np.exp(a[1])])):
    return sg.Chart(Normal(), ["mean", "log_scale"], lambda a: [a[0], np.exp(a[1])], jacobian)


def _code(**options):
    noise = {"noise_std": 0.5, "correlation": 0.5, "correlation_width": 0.8}
    return sg.PopulationCode(np.linspace(-3, 3, 7), width=1.2, **noise, **options)


_WIDE = ngd.Perceptron(np.ones((2, 1)), [[1, 1]], [0.3], [0, 0], activation="erf", frozen="b")

CASES = {
    "one component": (sg.GaussianMixture(1), [0.4]),
    "mixture": (MIXTURE, [0.3, -0.5, 1.0]),
    "three components": (sg.GaussianMixture(3), [0.3, 0.5, -1.0, 0.2, 2.0]),
    "separation": (MIXTURE.separation_chart(), [0.2, 1.5, 0.3]),
    "logits": (sg.GaussianMixture(3).logit_chart(), [0.3, -0.5, -1.0, 0.2, 2.0]),
    "population": (_code(), [0.3, -0.5, 1.0]),
    "synchrony": (_code(synchrony=0.8).logit_chart(), [0.3, -0.5, 1.0]),
    "unknown synchrony": (_code(synchrony="unknown").separation_chart(), [0.1, 1.0, 0.3, 0.7]),
    "cone": (sg.Cone(1.0, 1), [0.8, 2.0]),
    "wide cone": (sg.Cone(2.0, 3), [-1.5, 1.0, 2.0, 4.0]),
    "arma": (sg.ARMA(1, 1), [0.6, 0.3]),
    "longer arma": (sg.ARMA(2, 3), [0.5, -0.3, -0.4, 0.2, 0.1]),
    "ar": (sg.ARMA(2, 0), [0.5, -0.3]),
    "ma": (sg.ARMA(0, 1), [-0.7]),
    "firing": (sg.NeuralFiring(3), FIRING),
    "mixed": (sg.NeuralFiring(2).mixed_chart(1), [0.3, 0.6, 1.0]),
    "perceptron": (erf_units(2), [1.0, 0.2, -0.3, 0.8, 1.0, -0.7]),
    "two outputs": (sg.PerceptronModel(_WIDE, 0.5), [1.0, 0.2, -0.3, 0.8, 1.0, -0.7]),
    "least of a user's": (Poisson(), [3.0]),
    "a user's formulas": (Normal(), [1.0, 0.5]),
    "a user's chart": (log_scale(), [1.0, -0.5]),
}
