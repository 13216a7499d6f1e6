"""The one training loop."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._backend import Array, on_device, sharded
from ._checks import as_count, as_number
from ._errors import DivergenceError
from ._network import Data, Perceptron, check_network
from ._tables import TRAINED_RANGE
from ._training._whitened import Whitened
from .optim import DampedNaturalGradient, Optimizer, _within_range

_WINDOW = 10  # epochs over which the stopping rule compares the loss
_WORSE = 1.001  # a final loss above the first times this is no rounding error
_QUIET_SECONDS = 2.0  # a shorter run shows no progress bar


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainResult:
    """What `train` returns.

    Attributes
    ----------
    net : Perceptron
        The trained network, on the raw inputs.
    loss : array, (epochs run + 1, ...)
        The mean of ½‖f − z‖² at the start and after each epoch.
    converged : bool array, (...)
        Whether the stopping rule was met, at a loss no higher than the first.
    reason : str
        A sentence on why training stopped.
    rank : int array, (...), or None
        In how many directions the inputs vary, if they were whitened. In the others the weights
        keep their starting values.
    """

    net: Perceptron
    loss: Array
    converged: Array
    reason: str
    rank: Array


class _Objective:
    """The loss and gradient on the data, with the last answer kept."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._net: Perceptron | None = None

    def __call__(self, net: Perceptron) -> tuple[Array, Array]:
        if net is not self._net:
            answer = self._data.evaluate(net._parts, net.activation, net._layout)
            self._loss, self._gradient = (net._layout.unflatten(net._backend, x) for x in answer)
            self._net = net
        return self._loss, self._gradient


@contextlib.contextmanager
def _progress_bar(epochs: int, progress: bool | None) -> Iterator[Callable[[int], None]]:
    """A function to call after each epoch. The bar, with its thread, is made only once due."""
    due = time.monotonic() + (_QUIET_SECONDS if progress is None else 0)
    bar = None

    def advance(epoch: int) -> None:
        nonlocal bar
        if bar is not None:
            bar.update()
        elif (progress is None or progress) and time.monotonic() >= due:
            from tqdm import tqdm

            bar = tqdm(desc="training", total=epochs, initial=epoch, unit="epoch", leave=False)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()


def _check_mode(optimizer: Any, loss: Any, batch_size: Any, rows: int) -> None:
    if isinstance(optimizer, type) or not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must be an object with init and update, such as "
            f"ngd.optim.GradientDescent(rate=0.1); got {optimizer!r}."
        )
    if not isinstance(loss, str) or loss != "squared":
        raise ValueError(f'loss must be "squared", the only loss in this version; got {loss!r}.')
    if batch_size is not None and as_count("batch_size", batch_size, least=1) < rows:
        raise ValueError(
            f"This version trains on the full batch of {rows} rows; got batch_size={batch_size}. "
            "Leave it at None."
        )


def _reason(converged: int, worse: int, count: int, tol: float, epochs: int) -> str:
    if converged == count:
        return f"Converged: the loss moved less than {tol:g} of its value over {_WINDOW} epochs."
    if worse:
        which = f" for {worse} of {count} networks" if count > 1 else ""
        return f"Diverged: the loss ended above its start{which}. Lower the rate."
    some = f" {converged} of {count} networks converged." if converged else ""
    return f"Reached the limit of {epochs} epoch{'' if epochs == 1 else 's'}.{some}"


@on_device
def train(
    net: Perceptron,
    x: Any,
    z: Any,
    *,
    optimizer: Optimizer | None = None,
    loss: str = "squared",
    batch_size: int | None = None,
    epochs: int = 500,
    tol: float = 1e-6,
    progress: bool | None = None,
) -> TrainResult:
    """Fit a network, or a batch of them, by minimising the mean of ½‖f(x) − z‖².

    Parameters
    ----------
    net : Perceptron
        The start. Its frozen parts stay as they are.
    x, z : array
        Inputs and targets, shaped as for `Perceptron.gradient`. They may be Dask arrays, chunked
        along their rows.
    optimizer : optional
        One from `ngd_xp.optim`. The default is ``DampedNaturalGradient()``, which needs no rate.
    loss : {"squared"}
    batch_size : None
        Every update uses all the rows.
    epochs : int
        The most updates to make. Each costs one pass over the data, O(Nnm).
    tol : float
        A network stops once its loss has changed by less than `tol` times its value over ten
        epochs. With 0, all epochs run.
    progress : bool, optional
        Whether to show a progress bar. By default one appears after two seconds.

    Returns
    -------
    TrainResult

    Raises
    ------
    DivergenceError
        If the loss stops being finite. The default optimizer never lets it rise.

    Examples
    --------
    >>> import numpy as np, ngd_xp as ngd
    >>> x = np.random.default_rng(0).normal(size=(500, 5))
    >>> teacher, student = ngd.Perceptron.random(5, 1, rng=1), ngd.Perceptron.random(5, 1, rng=2)
    >>> result = ngd.train(student, x, teacher(x), progress=False)
    >>> print(result.converged, result.loss[-1] < 1e-20)
    True True
    """
    check_network(net)
    if sharded(net._parts.W):
        raise TypeError(
            "train takes Dask arrays for x and z, but needs W in memory. Build the network from "
            "W.compute(), or step it yourself with net.gradient and fisher(net).solve, and "
            "persist each new θ."
        )
    backend, xp, layout = net._backend, net._backend.xp, net._layout
    epochs, tol = as_count("epochs", epochs), as_number("tol", tol, zero=True)
    data = Data.checked(x, z, layout, backend, net.dtype)
    optimizer = DampedNaturalGradient() if optimizer is None else optimizer
    _check_mode(optimizer, loss, batch_size, data.x.shape[1])
    net = net._with_parts(net._parts, data.x.dtype)

    rank = None
    # Overflow is detected from the loss, and reported as divergence.
    with np.errstate(all="ignore"), _progress_bar(epochs, progress) as advance:
        run = functools.partial(_run, optimizer=optimizer, epochs=epochs, tol=tol, advance=advance)
        if isinstance(optimizer, DampedNaturalGradient):
            net, losses, settled, rank = _run_whitened(run, net, data, moves=epochs > 0)
        else:
            net, losses, settled = run(net, data)

    def export(x: Array) -> Array:
        return xp.reshape(x, layout.batch) if layout.batch else x[0]

    # A step that saturates every unit also leaves a loss that no longer changes.
    worse = losses[-1, :] > _WORSE * losses[0, :]
    counts = backend.read(xp.sum(backend.cast(xp.stack([settled & ~worse, worse])), axis=1))
    return TrainResult(
        net=net,
        loss=xp.reshape(losses, (losses.shape[0], *layout.batch)),
        converged=export(settled & ~worse),
        reason=_reason(int(counts[0]), int(counts[1]), layout.count, tol, epochs),
        rank=None if rank is None else export(rank),
    )


def _run_whitened(
    run: Callable[[Perceptron, Data], tuple[Perceptron, Array, Array]],
    net: Perceptron,
    data: Data,
    *,
    moves: bool,
) -> tuple[Perceptron, Array, Array, Array]:
    """What `run` gives on the whitened problem, in raw terms, and the rank of the inputs."""
    backend, xp = net._backend, net._backend.xp
    white = Whitened.of(net, data)
    if not backend.read(xp.all(_within_range(white.net))):
        raise ValueError(
            "On this x, the starting network's units are saturated: Wᵀx + b has a size of "
            f"{TRAINED_RANGE:g} or more. Standardise x, or start from smaller weights."
        )
    start, first_loss = white.aligned()
    end, losses, settled = run(start if moves else white.net, white.data)
    if moves:
        losses = xp.concat([first_loss[None, :], losses[1:, :]])
    losses = backend.cast(backend.cast(losses) * white.scale[:, 0, 0] ** 2, net.dtype)
    rank = white.inputs.rank + xp.zeros_like(settled, dtype=xp.int64)
    return white.restore(end), losses, settled, rank


def _run(
    net: Perceptron,
    data: Data,
    optimizer: Optimizer,
    epochs: int,
    tol: float,
    advance: Callable[[int], None],
) -> tuple[Perceptron, Array, Array]:
    """The final network, the losses (epochs run + 1, B) and which networks met the stopping rule.

    A network's result is recorded when it stops, so the rest of the batch cannot change it.
    """
    backend, xp, layout = net._backend, net._backend.xp, net._layout
    objective = _Objective(data)
    losses = [xp.reshape(objective(net)[0], (-1,))]
    if not backend.read(backend.finite(losses[0])):
        raise ValueError(
            f"The loss of the starting network is not finite in {net.dtype}. Rescale x, z or the "
            "network's parameters."
        )
    final, done = layout.join(backend, net._parts), xp.zeros_like(losses[0], dtype=xp.bool)
    state = optimizer.init(net)
    for epoch in range(1, epochs + 1):
        if backend.read(xp.all(done)):
            break
        net, state = optimizer.update(net, state, objective)
        # The default optimizer knows the loss of the network that it kept.
        known = isinstance(optimizer, DampedNaturalGradient)
        latest = xp.reshape(state.loss if known else objective(net)[0], (-1,))
        theta = layout.join(backend, net._parts)
        sound = done | (xp.isfinite(latest) & xp.all(xp.isfinite(theta), axis=-1))
        if not backend.read(xp.all(sound)):
            where = layout.locate(int(backend.read(xp.argmin(backend.cast(sound)))))
            raise DivergenceError(
                f"Training diverged at step {epoch}{where}: the loss is no longer finite. Lower "
                "the rate, or use the default optimizer. The error's .net is the last finite "
                "network.",
                epoch,
                net._with_flat(final),
            )
        final = xp.where(done[:, None], final, theta)
        losses.append(xp.where(done, losses[-1], latest))
        if epoch >= _WINDOW and tol > 0:
            window = xp.stack(losses[-_WINDOW - 1 :])
            done = xp.max(window, axis=0) - xp.min(window, axis=0) <= tol * losses[-1]
        advance(epoch)
    return net._with_flat(final), xp.stack(losses), done
