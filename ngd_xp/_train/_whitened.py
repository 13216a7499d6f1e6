"""Move a fitting problem to white inputs and targets of size 1, and move its solution back."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backend import Array, Backend, spec
from .._inputs import Affine, average, column_means, emphasised, greatest_size, whiten
from .._models import within_range
from .._network import Data, Parts, Perceptron
from .._objective import Table
from .._tables import TRAINED_RANGE
from ._plan import Plan
from ._result import Fit, State, TrainResult
from ._run import on_table

# An output this many times the size of the targets is shrunk before training.
_OVERSHOOT = 4.0


def _energy(backend: Backend, x: Array, weights: Array) -> Array:
    x = emphasised(backend, x, weights)
    return backend.gather(backend.xp.sum(x * x, axis=(1, 2)))


@dataclass(frozen=True)
class Whitened:
    """`net` on `data` is the same function as `original` on the raw data, shifted and scaled."""

    given: Perceptron
    original: Perceptron  # the same, less any weights that decay takes out
    net: Perceptron
    data: Data
    change: Affine  # from the raw inputs to the white
    rank: Array
    scale: Array  # (B, 1, 1), of the targets
    penalty: Array  # as in Table

    @classmethod
    def of(cls, net: Perceptron, data: Data, decays: bool = False) -> "Whitened":
        """Centre the inputs only if b is trained, and the targets only if c is.

        If the weights `decay`, they are taken out of the directions that the data lack.
        """
        backend, xp, layout = net.backend, net.backend.xp, net.layout
        given, dtype = net, data.x.dtype
        raw = Parts(*map(backend.cast, net.parts))
        weights = None if data.weights is None else backend.cast(data.weights)
        inputs = whiten(backend, data.x, "b" in layout.trained, weights)
        change = Affine(backend, inputs.mean, inputs.colourer, inputs.whitener)
        white_W, a, white_b, c = moved = change.forward(raw)
        fixed, lacking = None, backend.read(xp.any(inputs.rank < layout.n))
        if lacking and decays and "W" in layout.trained:
            net = net.with_parts(change.back(moved), net.dtype)
        elif lacking:  # the start may use the other directions
            whole = backend.matmul(backend.cast(data.x) - inputs.mean, raw.W.mT)
            seen = white_W.mT if inputs.mixer is None else inputs.mixer @ white_W.mT
            fixed = backend.cast(whole - backend.cast(inputs.white) @ seen, dtype)

        # G grows as a², so bring the a that training will end with to a size near 1.
        z = backend.cast(data.z)
        linear = data.loss == spec.SQUARED  # logits have a scale of their own
        centre = column_means(backend, z, linear and "c" in layout.trained, weights)
        spread = emphasised(backend, z - centre, weights) if "a" in layout.trained else a
        size = greatest_size(backend, spread)
        size = xp.where(size > 0, size, xp.ones_like(size)) if linear else xp.ones_like(size)
        scale = 2 ** xp.round(xp.log2(size))
        white = Parts(white_W, a / scale, white_b, (c - centre[:, 0, :]) / scale[:, 0, :])
        z = backend.cast((z - centre) / scale, dtype)
        data = dataclasses.replace(data, x=inputs.white, z=z, fixed=fixed, mixer=inputs.mixer)
        ones = Parts(*map(xp.ones_like, white))
        penalty = Parts(ones.W * (inputs.gains * size / scale) ** 2, ones.a, 0 * ones.b, 0 * ones.c)
        white_net = net.with_parts(white, dtype)
        factors = white_net.layout.join(backend, penalty)
        return cls(given, net, white_net, data, change, inputs.rank, scale, factors)

    def aligned(self) -> tuple[Perceptron, Array]:
        """`net` with its output brought to the targets' level and size, and its loss before.

        Steps would close such a gap by saturating the units, from which training does not recover.
        The loss cannot rise, and only trained parts move.
        """
        backend, xp, net = self.net.backend, self.net.backend.xp, self.net
        a, c, trained = net.parts.a, net.parts.c[:, None, :], net.layout.trained
        weights = self.data.weights
        without_c = net.parts._replace(c=xp.zeros_like(net.parts.c))
        output = self.data.outputs(without_c, net.activation)
        loss = _energy(backend, output + c - self.data.z, weights) / (2 * output.shape[1])
        if "a" in trained:
            wanted = self.data.z if "c" in trained else self.data.z - c
            have = output - column_means(backend, output, "c" in trained, weights)
            ratio = xp.sqrt(_energy(backend, wanted, weights) / _energy(backend, have, weights))
            gain = xp.where(ratio < 1 / _OVERSHOOT, ratio, xp.ones_like(ratio))[:, None, None]
            a, output = gain * a, gain * output
        if "c" in trained:
            c = average(backend, self.data.z - output, weights)
        return net.with_parts(net.parts._replace(a=a, c=c[:, 0, :]), net.dtype), loss

    def restore(self, net: Perceptron) -> Perceptron:
        """The raw network. Frozen parts, and directions that the data lack, keep their values."""
        cast, scale = net.backend.cast, self.scale
        W, _, b, c = map(cast, self.original.parts)
        pairs = zip(net.parts, self.net.parts, strict=True)
        dW, _, db, dc = self.change.back(Parts(*(cast(new) - cast(old) for new, old in pairs)))
        raw = Parts(W + dW, cast(net.parts.a) * scale, b + db, c + dc * scale[:, 0, :])
        trained = {name: getattr(raw, name) for name in net.layout.trained}
        return self.original.with_parts(self.original.parts._replace(**trained), net.dtype)


def on_white_inputs(net: Any, data: Data, plan: Plan) -> Any:
    backend, xp, state = net.backend, net.backend.xp, plan.resumed
    with np.errstate(all="ignore"):
        white, start = _white_place(net, data, state, plan.needs.decays)
        first_loss = None
        if start is None:
            start, state = white.net, None
            if not backend.read(xp.all(within_range(start))):
                raise ValueError(
                    "On this x, the starting network's units are saturated: Wᵀx + b has a size of "
                    f"{TRAINED_RANGE:g} or more. Standardise x, or start from smaller weights."
                )
            if plan.epochs and data.loss == spec.SQUARED:
                start, first_loss = white.aligned()

    def export(result: TrainResult) -> TrainResult:
        losses = xp.reshape(result.loss, (result.loss.shape[0], net.layout.count))
        if first_loss is not None:
            losses = xp.concat([first_loss[None, :], losses[1:, :]])
        losses = backend.cast(backend.cast(losses) * white.scale[:, 0, 0] ** 2, net.dtype)
        place = (white.given, result.net) if plan.epochs or state else None
        run = Fit.describe(net, plan.optimizer)
        return dataclasses.replace(
            result,
            net=white.restore(result.net),
            loss=xp.reshape(losses, result.loss.shape),
            rank=net.layout.each(backend, white.rank + xp.zeros_like(losses[0, :], dtype=xp.int64)),
            state=dataclasses.replace(result.state, run=run, whitened=place),
        )

    plan = dataclasses.replace(plan, resumed=state, fresh=plan.optimizer.init(start))
    return on_table(start, Table(white.data, white.penalty), plan, export)


def _white_place(
    net: Perceptron, data: Data, state: State | None, decays: bool
) -> tuple[Whitened, Any]:
    """The whitened problem, and the white network that a resumed run had reached on it, if any.

    Whitening `net` anew would give the same function, but with other rounding and another scale.
    """
    if state and state.whitened:
        origin, reached = state.whitened
        if (origin.layout, origin.dtype) == (net.layout, net.dtype):
            white = Whitened.of(origin, data, decays)
            if white.net.layout == reached.layout and origin.activation == net.activation:
                pairs = zip(white.restore(reached).parts, net.parts, strict=True)
                loss = Table(white.data).evaluate(reached, slopes=False).loss
                same = [loss == state.recent[-1], *(mine == given for mine, given in pairs)]
                if all(net.backend.all_true(same)):
                    return white, reached
    white = Whitened.of(net, data, decays)
    if state and state.whitened and state.loaded:  # another machine's whitening rounds differently
        loss = Table(white.data).evaluate(white.net, slopes=False).loss
        if state.same_loss(net.backend, loss):
            return white, white.net
    return white, None
