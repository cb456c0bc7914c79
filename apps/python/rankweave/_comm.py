"""The communicator, through which a program does everything."""

import json
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import numpy as np

from . import _experts, _files, _native, _process
from ._array import DistArray, per_axis
from ._cut import Cut, checked_grid
from ._errors import InvalidError, collective, describe
from ._experts import Routed
from ._files import Attributes, Path
from ._group import Group, as_plan, equal_counts
from ._kinds import (
    Array,
    convert,
    counts_like,
    counts_list,
    dtype_name,
    facts,
    kind_of,
    numpy_to_receive,
    writable_copy,
)
from ._matmul import matmul
from ._options import options_text, settings

NUMBERS = (int, float, complex, np.generic)


class Comm:
    """A set of ranks, each with a device, that exchange data.

    `mpi_comm` is a communicator of mpi4py's. The default is all ranks, and MPI is started if need be. The keywords are
    the keys of a job's [runtime] table, such as `backend="cpu"` and `timeout="30s"`.

    Every rank must make the same collective calls in the same order. A wrong argument on one rank raises the same
    `rankweave.Error` on all. A call follows the work that is queued on the current streams of its arrays' libraries, and
    its results are complete when it returns.

    The end of a `with` block closes it. If that is left by an exception, the other ranks get an error and do not wait.
    Otherwise it stays open until `close` or the end of the program.
    """

    def __init__(self, mpi_comm: Any = None, **runtime: Any) -> None:
        handle = _process.fortran_handle(mpi_comm)
        try:
            options, refusal = options_text(runtime), None
        except (TypeError, AttributeError) as exception:
            options, refusal = "", f"a keyword has a value that no key takes: {describe(exception)}"
        self._open(_native.Comm(handle, options, refusal))

    def _open(self, native: _native.Comm) -> None:
        self._native, self._at_once = native, _native.Operations(native, False)
        self._parts: list[Comm] = []
        _process.open_comms.append(native)

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._native.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._native.size

    @property
    def backend(self) -> str:
        """Where it computes: "cpu", "cuda" or "hip"."""
        return self._native.backend

    @property
    def device(self) -> int | None:
        """The number of this rank's GPU, on which its arrays must be. It is None on the CPU."""
        return None if self.backend == "cpu" else self._native.device

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._native.closed

    def __repr__(self) -> str:
        place = self.backend if self.device is None else f"{self.backend} {self.device}"
        return (
            f"<rankweave.Comm rank {self.rank} of {self.size} on {place}{', closed' if self.closed else ''}>"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        while self._parts:
            self._parts.pop().__exit__(kind, value, traceback)
        _process.close(self._native, value)

    def close(self) -> None:
        """Ends its groups and the communicators that were split from it, and waits for the other ranks to do so."""
        self.__exit__(None, None, None)

    @collective
    def split(self, color: int, key: int = 0) -> "Comm":
        """The communicator of the ranks that give the same `color`, ordered by `key` and then by rank."""
        part = Comm.__new__(Comm)
        part._open(self._native.split(color, key + (1 << 62)))
        self._parts = [*(other for other in self._parts if not other.closed), part]
        return part

    def counters(self) -> dict[str, int]:
        """What this rank has sent and launched so far."""
        return dict(self._native.counters())

    def free_idle_memory(self) -> None:
        """Frees the memory that Rankweave keeps for reuse, such as a product's workspace."""
        self._native.free_idle_memory()

    # Transfers and collectives

    def group(self) -> Group:
        """A new group of operations. In a `with` statement it runs at the end of the block."""
        return Group(self)

    def send(self, array: Array, peer: int, tag: int = 0) -> None:
        """A group of one send. Like `MPI_Ssend`, it returns only after `peer` has begun to receive."""
        with self.group() as group:
            group.send(array, peer, tag)

    def recv(self, array: Array, peer: int, tag: int = 0) -> Array:
        """A group of one receive. It returns `array`."""
        with self.group() as group:
            group.recv(array, peer, tag)
        return array

    @collective
    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._at_once.barrier()

    def _overwritten(self, array: Array, in_place: bool) -> Array:
        if isinstance(array, NUMBERS):
            return np.array(array)
        return array if in_place else writable_copy(self._native, array, array)

    @staticmethod
    def _returned(array: Array, written: Array) -> Array:
        if isinstance(array, NUMBERS):
            return written[()] if isinstance(array, np.generic) else written.item()
        return array if written is array else kind_of(array).finish(written)

    @collective
    def all_reduce(self, array: Array, op: str = "sum", *, in_place: bool = True) -> Array:
        """Combines all ranks' arrays element by element, in place, and returns the array.

        `op` is "sum", "product", "min" or "max". For a number, or with `in_place=False` as JAX needs, the result is new.
        """
        written = self._overwritten(array, in_place)
        self._at_once.reduce(written, op, None)
        return self._returned(array, written)

    @collective
    def reduce(self, array: Array, root: int = 0, op: str = "sum", *, in_place: bool = True) -> Array:
        """As `all_reduce`, but only `root` gets the result. The others keep their own values."""
        written = self._overwritten(array, in_place)
        self._at_once.reduce(written, op, root)
        return self._returned(array, written)

    @collective
    def broadcast(self, array: Array, root: int = 0, *, in_place: bool = True) -> Array:
        """Overwrites the array with that of `root`, and returns it. For a number, or with `in_place=False`, the result is new."""
        written = self._overwritten(array, in_place)
        self._at_once.broadcast(written, root)
        return self._returned(array, written)

    @collective
    def all_gather(self, rows: Array) -> Array:
        """All ranks' arrays joined along the first axis, in which they may differ. A number counts as an array of one."""
        rows = np.array([rows]) if isinstance(rows, NUMBERS) else rows
        kind = kind_of(rows)
        return kind.finish(_native.all_gather(self._native, rows, kind.empty_to_receive))

    @collective
    def reduce_scatter(self, rows: Array, counts: Sequence[int] | None = None, op: str = "sum") -> Array:
        """Combines all ranks' arrays, and returns this rank's rows of that. `counts` has the rows for each rank, unless all get as many."""
        listed = equal_counts(rows, self.size) if counts is None else counts_list(self._native, counts)
        kind, shape = kind_of(rows), facts(rows).shape
        self._native.agree_on(f"reduce_scatter(rows of {shape[1:]})")
        out = kind.empty(self._native, rows, (listed[self.rank], *shape[1:]))
        self._at_once.reduce_scatter(rows, listed, out, op)
        return kind.finish(out)

    @collective
    def all_to_allv(
        self, rows: Array, send_counts: Sequence[int] | Array, plan: _native.Plan | Path | None = None
    ) -> tuple[Array, Array]:
        """Sends the first `send_counts[0]` rows to rank 0, the next to rank 1, and so on. A row is an entry of the first axis.

        It returns the rows that have come, in order of rank, and how many came from each rank. Those counts are a list,
        or an array if `send_counts` is one. `plan` is a `Plan`, or the path of one, which is then loaded at each call.
        """
        # The steps below would change nothing here, and take a fifth of the time of a small exchange.
        if type(rows) is np.ndarray and type(send_counts) is list and plan is None:
            return _native.all_to_allv(self._native, rows, send_counts, None, numpy_to_receive)
        native, kind = self._native, kind_of(rows)
        listed = counts_list(native, send_counts)
        received, counts = _native.all_to_allv(native, rows, listed, as_plan(plan), kind.empty_to_receive)
        return kind.finish(received), counts_like(native, counts, send_counts)

    @collective
    def run_plan(self, plan: _native.Plan | Path, array: Array) -> Array:
        """Runs the collective that a plan declares on the array's elements, and returns the output with one dimension."""
        checked = plan if isinstance(plan, _native.Plan) else _native.Plan(plan)
        known = facts(array)
        length = checked.for_ranks(self.size).output_length(int(np.prod(known.shape)))
        # What a plan does not write stays, so the output starts as zeros.
        out = self._zeros(array, (length,), known.dtype)
        self._at_once.run_plan(checked, array, out)
        return kind_of(array).finish(out)

    @collective
    def dispatch(
        self, tokens: Array, expert_ids: Array, experts: int, *, capacity: int | None = None
    ) -> Routed:
        """Sends each token, a row of `tokens`, to the experts that its row of `expert_ids` names. -1 drops a choice.

        Expert `e` is on rank `e // (experts // size)`. The result's `rows` are as many as arrive. To find that out, the call reads
        the expert numbers on the host. If all ranks give a `capacity` it does not, and `rows` has that length.
        """
        return _experts.dispatch(self, tokens, expert_ids, experts, capacity)

    @collective
    def combine(self, answers: Array, routed: Routed, weights: Array | None = None) -> Array:
        """Returns for each token of a `dispatch` the sum of its experts' answers times their weights.

        `answers` has a row for each of `routed.rows`, and `weights` the shape of the expert numbers. They are 1 by default.
        The sums are taken in float32 or wider, in a fixed order.
        """
        return _experts.combine(self, answers, routed, weights)

    # Distributed arrays

    @collective
    def array(
        self,
        piece: Array,
        axis: int = 0,
        *,
        grid: Sequence[int] | None = None,
        ghosts: int | Sequence[int] = 0,
    ) -> DistArray:
        """The ranks' pieces, of any lengths, joined along `axis`. Nothing is copied.

        With `grid`, there are `grid[i]` ranks along axis `i`, in row-major order. With `ghosts`, so many cells at each end
        of each axis of a piece are no part of the array, and `exchange_halo` fills them.
        """
        return DistArray._join(self, piece, axis, grid, ghosts)

    def _zeros(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        out = kind_of(like).empty(self._native, like, shape, dtype)
        _native.clear(self._native, out)
        return out

    @collective
    def zeros(
        self,
        shape: Sequence[int] | int,
        dtype: Any = None,
        *,
        axis: int = 0,
        grid: Sequence[int] | None = None,
        ghosts: int | Sequence[int] = 0,
        like: Array = None,
    ) -> DistArray:
        """An array of zeros, cut evenly along `axis` or over `grid`.

        Its pieces have the kind, the device and by default the type of `like`. Without that, they are numpy's float64.
        """
        shape = [shape] if isinstance(shape, int) else shape
        like = np.empty(0) if like is None else like.padded if isinstance(like, DistArray) else like
        cut, widths = (
            Cut.even(shape, checked_grid(len(shape), self.size, axis, grid)),
            per_axis(ghosts, len(shape), "ghosts"),
        )
        if min(widths) < 0:
            raise InvalidError(f"there cannot be {widths} ghost cells")
        name = facts(like).dtype if dtype is None else dtype_name(dtype)
        padded = [
            length + 2 * width for length, width in zip(cut.piece_shape(self.rank), widths, strict=True)
        ]
        piece = kind_of(like).finish(self._zeros(like, padded, name))
        self._native.agree_on(
            f"zeros({tuple(shape)} {name} on a grid of {cut.grid}, with {widths} ghost cells)"
        )
        return DistArray(self, piece, cut, widths)

    @collective
    def eye(
        self,
        size: int,
        dtype: Any = None,
        *,
        axis: int = 0,
        grid: Sequence[int] | None = None,
        like: Array = None,
    ) -> DistArray:
        """The identity matrix, cut and placed as by `zeros`."""
        zeros = self.zeros((size, size), dtype, axis=axis, grid=grid, like=like)
        rows, columns = zeros.slices
        height, width = facts(zeros.padded).shape
        on_diagonal = np.eye(height, width, rows.start - columns.start, dtype=bool)
        ones = convert(self._native, on_diagonal, zeros.padded)
        return zeros._like(kind_of(ones).astype(ones, facts(zeros.padded).dtype))

    @collective
    def distribute(self, whole: Array, axis: int = 0, *, grid: Sequence[int] | None = None) -> DistArray:
        """An array that every rank has, cut evenly. Each rank's piece is a view of its own `whole`."""
        known = facts(whole)
        cut = Cut.even(known.shape, checked_grid(len(known.shape), self.size, axis, grid))
        piece = whole[DistArray(self, whole, cut).slices]
        self._native.agree_on(f"distribute({known.shape} {known.dtype} over a grid of {cut.grid})")
        return DistArray(self, piece, cut)

    _multiply = staticmethod(matmul)

    # Files and jobs

    @collective
    def write(
        self,
        path: Path,
        datasets: Mapping[str, Any],
        mode: str = "w",
        *,
        attrs: Attributes | None = None,
        compression: str | int | None = None,
        chunks: Sequence[int] | None = None,
        index: Any = None,
    ) -> None:
        """Writes distributed arrays to an HDF5 file, by name. Of a number or a plain array, that of rank 0 is written.

        mode: "w" makes a new file, which may replace only one of Rankweave's. "a" adds to any file, or makes one.
        attrs: the attributes of each dataset or group, as in `{"/u": {"unit": "m"}}`. The file's own are those of "/".
        compression: "gzip", or its level.
        index: writes into `dataset[index]` of datasets that exist, as with `numpy.s_[3, :, ::2]`.
        """
        if mode not in ("w", "a"):
            raise InvalidError(f'`mode` is "w" or "a", and not "{mode}"')
        _files.write(
            self,
            path,
            datasets,
            is_addition=mode == "a",
            attributes=attrs,
            compression=compression,
            chunks=chunks,
            index=index,
        )

    @collective
    def append(
        self,
        path: Path,
        datasets: Mapping[str, Any],
        axis: int | None = None,
        *,
        attrs: Attributes | None = None,
        compression: str | int | None = None,
        chunks: Sequence[int] | None = None,
    ) -> None:
        """Adds each value to its time series, which has one more axis in front, or to the end of its dataset's `axis`.

        The first call makes the dataset, and the file if need be. The rest is as for `write`.
        """
        _files.write(
            self,
            path,
            datasets,
            is_addition=True,
            attributes=attrs,
            compression=compression,
            chunks=chunks,
            is_appended=True,
            axis=axis,
        )

    @collective
    def read(
        self,
        path: Path,
        dataset: str,
        axis: int = 0,
        *,
        grid: Sequence[int] | None = None,
        index: Any = None,
        dtype: Any = None,
        like: Array = None,
        out: DistArray | None = None,
    ) -> Any:
        """Reads a dataset as a distributed array, cut evenly along `axis` or over `grid`. A scalar gives a Python number.

        index: reads only `dataset[index]`, as with `numpy.s_[-1, :, ::2]`.
        dtype: what to convert the numbers to. By default they keep their type.
        like: an array whose kind and device the pieces get. By default they are numpy's.
        out: an array to overwrite instead.
        """
        return _files.read(self, path, dataset, axis, grid, index, dtype, like, out)

    @collective
    def read_attribute(self, path: Path, name: str, key: str) -> Any:
        """The attribute `key` of the dataset or group `name`, on every rank."""
        return _native.read_attribute(self._native, path, name, key)

    @collective
    def run_job(
        self,
        path: Path,
        overrides: Mapping[str, Any] | None = None,
        *,
        output: Path | None = None,
        resume: bool = False,
        force: bool = False,
    ) -> list[dict[str, Any]]:
        """Runs a job file on these ranks, and returns a report of each step. Its [runtime] table has no effect.

        `overrides` replaces values, as in `{"step.1.alpha": 2}`. The rest are the flags of `rankweave run`.
        """
        reports: list[dict[str, Any]] = json.loads(
            _native.run_job(self._native, path, settings(overrides or {}), output, resume, force)
        )
        return reports
