"""Which rank holds each element of a distributed array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ._errors import InvalidError


def even_parts(length: int, parts: int) -> tuple[int, ...]:
    """The lengths that numpy's `array_split` gives."""
    return tuple(length // parts + (part < length % parts) for part in range(parts))


def checked_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise InvalidError(f"an array of {ndim} dimensions has no axis {axis}")
    return axis % ndim


def checked_grid(ndim: int, ranks: int, axis: int, grid: Sequence[int] | None) -> tuple[int, ...]:
    """The ranks along each axis: `grid`, or else all along `axis`."""
    if grid is None:
        return tuple(ranks if other == checked_axis(axis, ndim) else 1 for other in range(max(ndim, 1)))
    if len(grid) != ndim or min(grid, default=0) < 1 or math.prod(grid) != ranks:
        raise InvalidError(f"the grid {tuple(grid)} does not arrange {ranks} ranks along {ndim} axes")
    return tuple(grid)


@dataclass(frozen=True)
class Cut:
    lengths: tuple[tuple[int, ...], ...]
    """The lengths of the parts of each axis."""
    divided: tuple[int, ...]
    """The axes that have several parts, from the one along which the ranks' numbers change slowest to the fastest."""

    @staticmethod
    def of(lengths: Sequence[tuple[int, ...]]) -> "Cut":
        """With the ranks in row-major order."""
        return Cut(tuple(lengths), tuple(axis for axis, parts in enumerate(lengths) if len(parts) > 1))

    @staticmethod
    def even(shape: Sequence[int], grid: Sequence[int]) -> "Cut":
        if min(shape) < 0:
            raise InvalidError(f"there is no array of the shape {tuple(shape)}")
        return Cut.of([even_parts(length, parts) for length, parts in zip(shape, grid, strict=True)])

    @staticmethod
    def joining(shapes: Sequence[Sequence[int]], grid: Sequence[int]) -> "Cut":
        """The one in which each rank has a piece of its shape."""
        steps = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
        cut = Cut.of(
            [
                tuple(shapes[part * step][axis] for part in range(grid[axis]))
                for axis, step in enumerate(steps)
            ]
        )
        for rank, shape in enumerate(shapes):
            if tuple(shape) != cut.piece_shape(rank):
                raise InvalidError(
                    f"rank {rank} has a piece of {tuple(shape)}, where those of the ranks before it leave room for "
                    f"{cut.piece_shape(rank)}"
                )
        return cut

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.lengths))

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(map(len, self.lengths))

    @property
    def order(self) -> list[int]:
        """All axes, with the divided ones first."""
        return [*self.divided, *(axis for axis in range(len(self.lengths)) if axis not in self.divided)]

    def _position(self, rank: int) -> list[int]:
        position = [0] * len(self.lengths)
        for axis in reversed(self.divided):
            rank, position[axis] = divmod(rank, len(self.lengths[axis]))
        return position

    def piece_shape(self, rank: int) -> tuple[int, ...]:
        return tuple(parts[part] for parts, part in zip(self.lengths, self._position(rank), strict=True))

    def piece_start(self, rank: int) -> tuple[int, ...]:
        return tuple(
            sum(parts[:part]) for parts, part in zip(self.lengths, self._position(rank), strict=True)
        )

    def rearranged(self, axes: Sequence[int | None]) -> "Cut":
        """Axis `i` of the result is axis `axes[i]` of this one, or a new one of length 1. No divided axis may be left out."""
        lengths = tuple((1,) if axis is None else self.lengths[axis] for axis in axes)
        return Cut(lengths, tuple(axes.index(axis) for axis in self.divided))

    def selected(self, indices: Sequence[range]) -> "Cut":
        """The one of these indices along each axis, each of which stays on its rank."""
        lengths = []
        for parts, wanted in zip(self.lengths, indices, strict=True):
            start, kept = 0, []
            for length in parts:
                kept.append(len(within(wanted, start, length)))
                start += length
            lengths.append(tuple(kept))
        return Cut(tuple(lengths), self.divided)


def within(indices: range, start: int, length: int) -> range:
    """Those of the rising `indices` that a part has, counted from its `start`."""
    first, end = (max(0, -((indices.start - bound) // indices.step)) for bound in (start, start + length))
    kept = indices[first:end]
    return range(kept.start - start, kept[-1] - start + 1, kept.step) if kept else range(0)
