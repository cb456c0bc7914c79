"""Dispatch and combine as single calls. Each prepares a group for its arrays, and runs it once."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from . import _native
from ._errors import InvalidError
from ._kinds import Array, convert, facts, kind_of

if TYPE_CHECKING:
    from ._comm import Comm


@dataclass(frozen=True)
class Routed:
    """What `Comm.dispatch` has brought to this rank, and the way back for `Comm.combine`."""

    rows: Array
    """The tokens by local expert, then by the rank that they come from, and then in the order that they had there."""
    counts: Array
    """The number of rows for each of this rank's experts."""
    experts: int
    """The number of experts on all ranks together."""
    _expert_ids: Array = field(repr=False)
    """A copy on the device, since the program may change its own."""


def _copy_on_device(comm: _native.Comm, array: Array) -> Array:
    copy = _native.allocate(comm, facts(array).shape, array, True)
    _native.copy(comm, array, copy)
    return copy


def _is_reached(comm: _native.Comm, array: Array) -> bool:
    return comm.backend == "cpu" or facts(array).is_on_device


def _input(comm: _native.Comm, array: Array) -> Array:
    """The kernels take only contiguous arrays on the device."""
    return array if _is_reached(comm, array) and facts(array).is_contiguous else _copy_on_device(comm, array)


class _Output:
    """A result beside `like`, and the device memory in which the kernels make it."""

    def __init__(
        self, comm: _native.Comm, like: Array, shape: tuple[int, ...], dtype: str | None = None
    ) -> None:
        self._comm, self._kind = comm, kind_of(like)
        self._result = self._kind.empty(comm, like, shape, dtype)
        self.on_device = (
            self._result if _is_reached(comm, like) else _native.allocate(comm, shape, self._result, True)
        )

    def finish(self) -> Array:
        if self.on_device is not self._result:
            _native.copy(self._comm, self.on_device, self._result)
        return self._kind.finish(self._result)


def _run_once(operations: _native.Operations) -> None:
    group = operations.prepare()
    try:
        group.run()
    finally:
        group.close()


def dispatch(comm: "Comm", tokens: Array, expert_ids: Array, experts: int, capacity: int | None) -> Routed:
    native, row_shape = comm._native, facts(tokens).shape[1:]
    if experts < 1 or experts % comm.size:
        raise InvalidError(f"{experts} experts cannot be dealt evenly to {comm.size} ranks")
    ids = _copy_on_device(native, expert_ids)
    if capacity is None:
        capacity = _native.rows_for_experts(native, ids, experts)
    rows, counts = (
        _Output(native, tokens, (capacity, *row_shape)),
        _Output(native, tokens, (experts // comm.size,), "int64"),
    )
    operations = _native.Operations(native, True)
    operations.dispatch(_input(native, tokens), ids, experts, rows.on_device, counts.on_device)
    _run_once(operations)
    return Routed(rows.finish(), counts.finish(), experts, ids)


def combine(comm: "Comm", answers: Array, routed: Routed, weights: Array | None) -> Array:
    native, known, ids = comm._native, facts(answers), routed._expert_ids
    weight_type = "float64" if known.dtype == "float64" else "float32"
    if weights is None:
        weights = np.ones(ids.shape, weight_type)
    elif facts(weights).dtype.startswith("complex"):
        raise InvalidError("the weights must be real")
    elif facts(weights).dtype != weight_type:
        weights = convert(native, weights, answers) if weight_type == "float64" else weights
        weights = kind_of(weights).astype(weights, weight_type)
    sums = _Output(native, answers, (ids.shape[0], *known.shape[1:]))
    operations = _native.Operations(native, True)
    operations.combine(_input(native, answers), ids, routed.experts, _input(native, weights), sums.on_device)
    _run_once(operations)
    return sums.finish()
