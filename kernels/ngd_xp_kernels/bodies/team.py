"""The threads that share one piece of work.

A body that takes a `team` is called by all of its lanes with the same arguments. With None it runs
in one thread, and the compiler drops all that is here.
"""

import threading
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from .vectors import Floats, cut, inlined, spliced

TALLY_ROWS = 32


class Team(NamedTuple):
    lane: int
    lanes: int
    board: Floats  # memory that the lanes share


def _barrier() -> None:
    threading.current_thread().syncthreads()  # type: ignore[attr-defined]  # on the simulator


@intrinsic
def _device_barrier(typing: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), ())
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.nvvm.barrier0"), ())
        return context.get_dummy_value()

    return types.none(), build


@overload(_barrier, jit_options={"forceinline": True})
def _compiled_barrier():  # type: ignore[no-untyped-def]
    return lambda: _device_barrier()


@inlined
def sync(team: Team | None) -> None:
    """Wait until every lane is here, and sees what the others have written."""
    if team is not None:
        _barrier()


@inlined
def share(team: Team | None, start: int, stop: int) -> range:
    """This lane's part of range(start, stop)."""
    if team is None:
        return range(start, stop)
    return range(start + team.lane, stop, team.lanes)


@inlined
def place(team: Team | None) -> tuple[int, int]:
    """This lane's number, and how many there are."""
    if team is None:
        return 0, 1
    return team.lane, team.lanes


@inlined
def leads(team: Team | None) -> bool:
    return place(team)[0] == 0


@spliced
def tile(team: Team, A: Floats) -> Floats:
    """Room for a square matrix on the board, or the matrix itself if there is none."""
    order = len(A)
    width = order | 1  # an odd stride spreads a column over the memory banks
    return cut(team.board, (order, width))[0] if order * width <= len(team.board) else A


@inlined
def tally(team: Team | None, k: int, count: int, value: float, out: Floats) -> None:
    """Add each lane's `value` to out[k], for k = 0, 1, …, count − 1 in turn.

    The sums are whole after the last call. They are taken in a fixed order, so results repeat. The
    board must hold TALLY_ROWS·(lanes + 1) numbers.
    """
    if team is None:
        out[k] += value
    else:
        last, stride = k % TALLY_ROWS, team.lanes + 1
        team.board[last * stride + team.lane] = value
        if last == TALLY_ROWS - 1 or k == count - 1:
            sync(team)
            for row in share(team, 0, last + 1):
                total = 0.0
                for other in range(team.lanes):
                    total += team.board[row * stride + other]
                out[k - last + row] += total
            sync(team)
