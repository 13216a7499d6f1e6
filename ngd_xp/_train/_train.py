"""`train`: its arguments, and the kinds of data that it runs on."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .._backend import backend_of, on_device, sharded
from .._checks import as_count, as_generator, as_number
from .._models import Reparametrized
from .._network import Data, Perceptron, check_loss, check_network, rows_shape
from ..optim import DampedNaturalGradient, Optimizer
from ..optim._objective import Model, Table
from ._result import State, TrainResult
from ._run import Plan, Run, widened
from ._whitened import on_white_inputs

_EPOCHS = 500


@on_device
def train(
    net: Perceptron | Reparametrized,
    x: Any,
    z: Any = None,
    *,
    optimizer: Optimizer | None = None,
    loss: str = "squared",
    batch_size: int | None = None,
    epochs: int | None = None,
    tol: float = 1e-6,
    sample_weight: Any = None,
    shuffle: bool | None = None,
    rng: Any = None,
    state: Any = None,
    callback: Callable[[TrainResult], Any] | None = None,
    progress: bool | None = None,
) -> TrainResult:
    """Fit a network, or a batch of independent ones, by minimising a mean loss.

    Parameters
    ----------
    net : Perceptron or dynamics.Reparametrized
        The start. Its frozen parts stay as they are.
    x, z : array
        Inputs and targets, shaped as for `Perceptron.gradient`. They may be Dask arrays, chunked
        along their rows. Without `z`, `x` is a stream: any iterable of such pairs (x, z), which
        are taken one at a time.
    optimizer : optional
        One from `ngd_xp.optim`. The default is ``DampedNaturalGradient()``, which needs no rate,
        and takes neither minibatches nor a stream.
    loss : {"squared", "logistic", "softmax", "brier"}
        The first is ½‖f − z‖². With the others the outputs are logits and `z` holds probabilities:
        the cross-entropy of each output's sigmoid, that of their softmax, and ½‖sigmoid(f) − z‖².
        For "softmax", `z` may also hold labels from 0, with no output axis.
    batch_size : int, optional
        Rows in an update. By default, all of `x`, or all of one pair of a stream.
    epochs : int, optional
        The most passes over the data: by default 500, or one over a stream.
    tol : float
        A network stops once its loss has changed by less than `tol` times its value over ten
        epochs. With 0, all epochs run.
    sample_weight : array, (N,) or (..., N), optional
        Each row's weight in the mean loss. Minibatches do not cancel it. A stream gives its weights
        as triples (x, z, weights), which are not rescaled.
    shuffle : bool, optional
        Whether each pass draws a new order of the rows, and another for each network of a batch.
        By default arrays are shuffled, and a stream's pairs are not.
    rng : int or numpy.random.Generator, optional
        The source of those orders.
    state : optional
        An earlier ``result.state``, to go on with its schedule, its estimates and its random
        numbers, in place of `rng`. With ``result.net``, the run then equals an unbroken one.
    callback : callable, optional
        It is given the `TrainResult` so far after each epoch, and ends the run by returning True.
    progress : bool, optional
        Whether to show a progress bar. By default one appears after two seconds.

    Returns
    -------
    TrainResult

    Raises
    ------
    DivergenceError
        If the loss stops being finite. The default optimizer refuses any such step.

    Notes
    -----
    Any exception that stops a run under way, Ctrl-C included, has the attribute ``result``: the
    run up to its last whole epoch, or its last whole pair of a stream.

    Examples
    --------
    >>> import numpy as np, ngd_xp as ngd
    >>> x = np.random.default_rng(0).normal(size=(500, 5))
    >>> teacher, student = ngd.Perceptron.random(5, 1, rng=1), ngd.Perceptron.random(5, 1, rng=2)
    >>> result = ngd.train(student, x, teacher(x), progress=False)
    >>> print(result.converged, result.loss[-1] < 1e-20)
    True True
    """
    if not isinstance(net, Reparametrized):
        check_network(net)
        if sharded(net.parts.W):
            raise TypeError(
                "train takes Dask arrays for x and z, but needs W in memory. Build the network "
                "from W.compute(), or step it yourself with net.gradient and fisher(net).solve, "
                "and persist each new θ."
            )
    kind, streamed = check_loss(loss, net.layout.p), z is None
    plan, resumed = make_plan(
        net, optimizer, batch_size, epochs, tol, shuffle, rng, state, progress, streamed=streamed
    )
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of the result so far; got {callback!r}.")
    plan = dataclasses.replace(plan, callback=callback)
    if streamed:
        if sample_weight is not None:
            raise TypeError("A stream takes no sample_weight. Give triples (x, z, weights).")
        _check_stream(x, plan)
        run = Run(net, plan, resumed)
        return run.finish(lambda: run.on_stream(functools.partial(_batches, x, kind)))

    data = Data.checked(x, z, net.layout, net.backend, net.dtype, kind)
    if sample_weight is not None:
        data = data.weighted(sample_weight, rows_shape(x))
    net = widened(net, data.x.dtype)
    if wants_whole_table(plan, data.rows) and isinstance(net, Perceptron):
        return on_white_inputs(net, data, plan, resumed)
    run = Run(net, plan, resumed)
    return run.finish(lambda: run.on_table(Table(data)))


def make_plan(
    net: Model,
    optimizer: Any,
    batch_size: Any,
    epochs: Any,
    tol: Any,
    shuffle: Any,
    rng: Any,
    state: Any,
    progress: bool | None,
    *,
    streamed: bool,
) -> tuple[Plan, State | None]:
    optimizer = DampedNaturalGradient() if optimizer is None else optimizer
    if isinstance(optimizer, type) or not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must be an object with init and update, such as "
            f"ngd.optim.GradientDescent(rate=0.1); got {optimizer!r}."
        )
    if not (shuffle is None or isinstance(shuffle, bool | np.bool_)):
        raise TypeError(f"shuffle must be True, False or None; got {shuffle!r}.")
    resumed = State.checked(state, net, optimizer)
    plan = Plan(
        optimizer=optimizer,
        batch_size=None if batch_size is None else as_count("batch_size", batch_size, least=1),
        epochs=(1 if streamed else _EPOCHS) if epochs is None else as_count("epochs", epochs),
        tol=as_number("tol", tol, zero=True),
        shuffle=not streamed if shuffle is None else bool(shuffle),
        rng=resumed.generator() if resumed else as_generator(rng),
        progress=progress,
    )
    return plan, resumed


def wants_whole_table(plan: Plan, rows: int | None) -> bool:
    """`plan.whole_table`. Raise if such an optimizer would not get all the rows."""
    if plan.whole_table and (rows is None or (plan.batch_size or rows) < rows):
        given = "a stream" if rows is None else f"batch_size={plan.batch_size} for {rows} rows"
        raise ValueError(
            f"{type(plan.optimizer).__name__} judges each step on the full batch; got {given}. "
            "Pass optimizer=ngd.optim.NaturalGradient(...), AdaptiveNaturalGradient(...) or "
            "GradientDescent(...)."
        )
    return plan.whole_table


_STREAM = "Without z, x must be a stream: an iterable of pairs (x, z)"


def _check_stream(stream: Any, plan: Plan) -> None:
    if backend_of(stream) or not (isinstance(stream, Iterable) or hasattr(stream, "__getitem__")):
        raise TypeError(f"{_STREAM}; got {type(stream).__name__}. Pass the targets as z.")
    wants_whole_table(plan, None)
    if plan.epochs > 1 and isinstance(stream, Iterator):
        raise ValueError(
            f"epochs={plan.epochs} needs a stream that can be read again, but x is an iterator. "
            "Pass a list, or an object whose __iter__ starts afresh."
        )


def _batches(stream: Iterable[Any], loss: int, current: Callable[[], Model]) -> Iterator[Table]:
    """One pass over the stream's pairs that have rows."""
    found = False
    for number, pair in enumerate(stream):
        if not isinstance(pair, tuple | list) or len(pair) not in (2, 3):
            raise TypeError(f"{_STREAM}; its item {number} is a {type(pair).__name__}.")
        net, (x, z, *weights) = current(), pair
        try:
            data = Data.checked(x, z, net.layout, net.backend, net.dtype, loss, empty=True)
            data = data.weighted(weights[0], rows_shape(x), relative=False) if weights else data
        except (TypeError, ValueError) as error:
            raise type(error)(f"In item {number} of the stream: {error}") from None
        if data.rows:
            found = found or not weights or not net.backend.all_true([data.weights == 0])[0]
            yield Table(data)
    if not found:
        raise ValueError(
            "The stream gave no examples, or none with a positive weight. An iterator that was "
            "read before is empty."
        )
