"""Groups: operations that run together, at once, in the background, or any number of times."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, Self

import numpy as np

from . import _native
from ._array import DistArray, per_axis
from ._errors import CancelledError, Error, InvalidError, as_error
from ._files import Path
from ._kinds import Array, counts_list, facts, kind_of

if TYPE_CHECKING:
    from ._comm import Comm

P = ParamSpec("P")


def as_plan(plan: _native.Plan | Path | None) -> _native.Plan | None:
    return plan if plan is None or isinstance(plan, _native.Plan) else _native.Plan(plan)


def equal_counts(array: Array, ranks: int) -> list[int]:
    rows = facts(array).shape[0]
    if rows % ranks:
        raise InvalidError(f"{rows} rows do not divide evenly among {ranks} ranks: give `counts`")
    return [rows // ranks] * ranks


def _recorded(*, is_blocking: bool = False) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Marks a collective operation. If its arguments are wrong, all ranks raise that when the group runs."""

    def decorate(method: Callable[P, None]) -> Callable[P, None]:
        @functools.wraps(method)
        def wrapper(group: Any, /, *arguments: Any, **keywords: Any) -> None:
            operations = group._recording()
            try:
                method(group, *arguments, **keywords)
            except Exception as exception:  # noqa: BLE001
                operations.refuse(as_error(exception), is_blocking)

        return wrapper  # type: ignore[return-value]

    return decorate


class Group:
    """Operations that run together, so that their order cannot deadlock. `Comm.group` makes one.

    Its methods only record. It then ends in one of three ways: `run`, which the end of a `with` block calls, `start` or
    `prepare`. An exception in the block cancels it. The group keeps its arrays alive, and a program must leave them alone
    while it runs. All ranks must record a communicator's collective operations in the same order.
    """

    def __init__(self, comm: "Comm") -> None:
        self._comm = comm
        self._operations: _native.Operations | None = _native.Operations(comm._native, True)
        self._refusal: Error | None = None

    def __repr__(self) -> str:
        return f"<rankweave.Group that {'is recording' if self._operations else 'has ended'}, on rank {self._comm.rank}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._operations is None:
            return
        if value is None:
            self.run()
        else:
            with contextlib.suppress(Error):
                self._end().discard()

    def _recording(self) -> _native.Operations:
        if self._operations is None:
            raise InvalidError("the group has run, started or been prepared already")
        return self._operations

    def _end(self) -> _native.Operations:
        operations, self._operations = self._recording(), None
        return operations

    def run(self) -> None:
        """Runs the operations, and returns when all have ended."""
        self.start().wait()

    def start(self) -> "Request":
        """Starts the operations, and returns at once. They advance whenever this thread waits in Rankweave, or tests."""
        return Request(self._end().start(), self._refusal)

    def prepare(self) -> "PreparedGroup":
        """Checks the operations and settles their routes once, to run them often. All ranks that they involve must call it."""
        try:
            running = self._end().prepare()
        except Error as error:
            raise self._refusal or error from None
        if self._refusal:
            running.close()
            raise self._refusal
        return PreparedGroup(running)

    def _transfer(self, record: Callable[[Array, int, int], None], array: Array, peer: int, tag: int) -> None:
        try:
            record(array, peer, tag)
        except Exception as exception:  # noqa: BLE001
            self._refusal = self._refusal or as_error(exception)
            # An empty transfer takes its place, so that the peer gets an error and does not wait.
            with contextlib.suppress(Error, TypeError, OverflowError):
                record(np.empty(0, np.uint8), peer, tag)

    def send(self, array: Array, peer: int, tag: int = 0) -> None:
        """Sends an array with any strides, in the order of its indices, to the oldest receive of `peer` with this tag."""
        self._transfer(self._recording().send, array, peer, tag)

    def recv(self, array: Array, peer: int, tag: int = 0) -> None:
        """Receives into an array with any strides. The send must have as many bytes."""
        self._transfer(self._recording().recv, array, peer, tag)

    @_recorded()
    def barrier(self) -> None:
        """Ends only when every rank has begun it."""
        self._recording().barrier()

    @_recorded()
    def broadcast(self, array: Array, root: int = 0) -> None:
        """Overwrites a contiguous array with that of `root`."""
        self._recording().broadcast(array, root)

    @_recorded()
    def all_reduce(self, array: Array, op: str = "sum") -> None:
        """As `Comm.all_reduce`, in place."""
        self._recording().reduce(array, op, None)

    @_recorded()
    def reduce(self, array: Array, root: int = 0, op: str = "sum") -> None:
        """As `Comm.reduce`."""
        self._recording().reduce(array, op, root)

    @_recorded()
    def all_gather(self, rows: Array, out: Array, counts: Sequence[int] | None = None) -> None:
        """Joins the ranks' rows in `out`. `counts` has the rows of each rank, unless all have as many."""
        listed = (
            equal_counts(out, self._comm.size) if counts is None else counts_list(self._comm._native, counts)
        )
        self._recording().all_gather(rows, out, listed)

    @_recorded()
    def reduce_scatter(
        self, rows: Array, out: Array, counts: Sequence[int] | None = None, op: str = "sum"
    ) -> None:
        """As `Comm.reduce_scatter`, into `out`."""
        listed = (
            equal_counts(rows, self._comm.size) if counts is None else counts_list(self._comm._native, counts)
        )
        self._recording().reduce_scatter(rows, listed, out, op)

    @_recorded()
    def all_to_allv(
        self,
        rows: Array,
        send_counts: Sequence[int],
        out: Array,
        recv_counts: Sequence[int],
        plan: _native.Plan | Path | None = None,
    ) -> None:
        """Sends so many rows to each rank in turn, and receives so many from each into `out`. The counts are read now."""
        sent, received = (counts_list(self._comm._native, counts) for counts in (send_counts, recv_counts))
        self._recording().all_to_allv(rows, sent, out, received, as_plan(plan))

    @_recorded()
    def run_plan(self, plan: _native.Plan | Path, array: Array, out: Array) -> None:
        """As `Comm.run_plan`, into `out`."""
        self._recording().run_plan(as_plan(plan), array, out)

    @_recorded(is_blocking=True)
    def redistribute(self, source: DistArray, target: DistArray) -> None:
        """Does `target[...] = source`. A group with this waits for the other ranks as it starts or is prepared."""
        self._recording().redistribute(source._with_ghosts(self._comm), target._with_ghosts(self._comm))

    @_recorded(is_blocking=True)
    def exchange_halo(self, array: DistArray, periodic: bool | Sequence[bool] = False) -> None:
        """As `DistArray.exchange_halo`. A group with this waits for the other ranks as it starts or is prepared."""
        self._recording().exchange_halo(
            array._with_ghosts(self._comm), per_axis(periodic, array.ndim, "periodic")
        )

    @_recorded(is_blocking=True)
    def all_to_allv_counted(self, rows: Array, send_counts: Array, out: Array, recv_counts: Array) -> None:
        """An all_to_allv that reads its int64 `send_counts` anew in each run, and writes `recv_counts`.

        The group must be prepared, and the arrays be contiguous and on the device. `rows` and `out` may be longer than is needed.
        """
        self._recording().all_to_allv_counted(rows, send_counts, out, recv_counts)

    @_recorded(is_blocking=True)
    def dispatch(self, tokens: Array, expert_ids: Array, rows: Array, counts: Array, *, experts: int) -> None:
        """As `Comm.dispatch`, into `rows` and the int64 `counts`. The length of `rows` is the capacity.

        The group must be prepared, and the arrays be contiguous and on the device. Each run reads `expert_ids` anew.
        """
        self._recording().dispatch(tokens, expert_ids, experts, rows, counts)

    @_recorded(is_blocking=True)
    def combine(self, answers: Array, expert_ids: Array, weights: Array, out: Array, *, experts: int) -> None:
        """The way back of a `dispatch` with the same `expert_ids`, into `out`. The weights are float32, or float64 for float64."""
        self._recording().combine(answers, expert_ids, experts, weights, out)


class Request:
    """A group that has started. It goes on, and keeps its arrays alive, even if this object is dropped.

    Only the thread that has started it can use it. The end of a `with` block waits for it, or cancels it after an exception.
    """

    def __init__(self, running: _native.Running, refusal: Error | None) -> None:
        self._running: _native.Running | None = running
        self._failure = refusal

    def __repr__(self) -> str:
        state = "under way" if self._running else f"failed: {self._failure}" if self._failure else "ended"
        return f"<rankweave.Request, {state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if value is None:
            self.wait()
        else:
            with contextlib.suppress(Error):
                self.cancel()

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the end, and raises the first failure. It is False if `timeout` seconds pass first; the group then goes on."""
        if self._running is not None:
            has_ended, failure = self._running.wait(timeout)
            if not has_ended:
                return False
            self._running.close()
            self._running, self._failure = None, self._failure or failure
        if self._failure:
            raise self._failure
        return True

    def test(self) -> bool:
        """Advances the group, and says whether it has ended. It raises a failure."""
        return self.wait(0)

    def cancel(self) -> bool:
        """Cancels what has not been matched, and waits for the rest. It is False if all had succeeded by then."""
        if self._running is not None:
            self._running.cancel()
        try:
            return not self.wait()
        except CancelledError:
            return True


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        _, handle = stream.__cuda_stream__()
        return int(handle)
    return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))


class PreparedGroup:
    """A group that runs any number of times on the same arrays, like MPI's persistent requests. `Group.prepare` makes one.

    Only the thread that has prepared it can use it. The end of a `with` block closes it.
    """

    def __init__(self, running: _native.Running) -> None:
        self._running, self._is_closed = running, False
        self._stream_sources = [(kind_of(array), array) for array in running.arrays_on_gpu()]

    def __repr__(self) -> str:
        return f"<rankweave.PreparedGroup{', closed' if self._is_closed else ''}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def run(self) -> None:
        """Makes one run, which has ended when this returns."""
        self._running.run()

    def start(self) -> None:
        """Starts a run, and returns at once."""
        self._running.start()

    def enqueue(self, stream: Any = None) -> None:
        """Puts one run on a GPU stream, in order with the kernels before and after it, and returns at once.

        The default is the current stream of the PyTorch or CuPy arrays, which may be capturing a graph. `stream` is one of
        either library's, or a handle. All ranks must enqueue that run. Call `wait` before you trust a result: a stream is
        released if a peer does not come. On the CPU, the call makes the whole run.
        """
        if stream is None:
            handles = {kind.current_stream(array) for kind, array in self._stream_sources} - {None}
            if len(handles) > 1:
                raise InvalidError("the group's arrays have different current streams: name one")
            stream = handles.pop() if handles else 0
        self._running.enqueue(_handle_of(stream))

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until all runs have ended, and raises their failure. It is False if `timeout` seconds pass first."""
        has_ended, failure = self._running.wait(timeout)
        if failure:
            raise failure
        return has_ended

    def test(self) -> bool:
        """Advances the group, and says whether its runs have ended. It raises a failure."""
        return self.wait(0)

    def cancel(self) -> None:
        """Cancels a run that is under way. The group then runs no more. A run on a stream is waited for instead."""
        self._running.cancel()

    def close(self) -> None:
        """Ends the group, and lets go of its arrays. Destroy the graphs that have captured it first."""
        self._running.close()
        self._is_closed, self._stream_sources = True, []
