"""numpy's basic indexing, for distributed arrays and for datasets."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._errors import InvalidError


class Selection(NamedTuple):
    indices: list[range]
    """What is taken along each axis."""
    axes: list[int | None]
    """For each axis of the result: the one that it comes from, or None if it is new."""


def _entries(key: Any) -> tuple[Any, ...]:
    entries = key if isinstance(key, tuple) else (key,)
    for entry in entries:
        is_integer = (
            hasattr(entry, "__index__") and not isinstance(entry, bool) and not getattr(entry, "ndim", 0)
        )
        if not (is_integer or isinstance(entry, slice) or entry is None or entry is Ellipsis):
            raise InvalidError(
                f"an index is an integer, a slice, None or ..., and not a {type(entry).__name__}"
            )
        if isinstance(entry, slice) and entry.step is not None and entry.step < 1:
            raise InvalidError("the step of a slice must be positive")
    return entries


def select(key: Any, shape: Sequence[int]) -> Selection:
    entries = list(_entries(key))
    left = len(shape) - sum(entry is not None and entry is not Ellipsis for entry in entries)
    dots = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    if left < 0 or len(dots) > 1:
        raise InvalidError(f"the index {key} has too many entries for the shape {tuple(shape)}")
    place = dots[0] if dots else len(entries)
    entries[place : place + 1] = [slice(None)] * left
    selection = Selection([], [])
    for entry in entries:
        axis = len(selection.indices)
        if entry is None:
            selection.axes.append(None)
        elif isinstance(entry, slice):
            selection.indices.append(range(shape[axis])[entry])
            selection.axes.append(axis)
        elif -shape[axis] <= entry < shape[axis]:
            index = operator.index(entry) % shape[axis]
            selection.indices.append(range(index, index + 1))
        else:
            raise InvalidError(f"the index {entry} is outside axis {axis}, whose length is {shape[axis]}")
    return selection


def as_text(key: Any) -> str:
    """An index as a job's `slice` has it. Text is taken as it is."""
    if isinstance(key, str):
        return key

    def text(entry: Any) -> str:
        if isinstance(entry, slice):
            return ":".join(
                "" if part is None else str(operator.index(part))
                for part in (entry.start, entry.stop, entry.step)
            )
        return "..." if entry is Ellipsis else str(entry)

    return ", ".join(map(text, _entries(key)))
