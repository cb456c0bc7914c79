"""Distributed arrays."""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np

from . import _native
from ._cut import Cut, checked_axis, checked_grid, within
from ._errors import InvalidError, collective
from ._index import Selection, select
from ._kinds import Array, Kind, as_numpy, convert, dtype_name, facts, kind_of, writable_copy

if TYPE_CHECKING:
    from ._comm import Comm


class Distributed(NamedTuple):
    """An array as the compiled part takes it."""

    piece: Array
    lengths: Sequence[Sequence[int]]
    order: Sequence[int]
    ghosts: Sequence[int]


def distributed(piece: Array, cut: Cut) -> Distributed:
    return Distributed(piece, cut.lengths, cut.order, [0] * len(cut.lengths))


def per_axis(value: Any, ndim: int, name: str) -> tuple[Any, ...]:
    """One value for all axes, or one for each."""
    values = tuple(value) if isinstance(value, Sequence) else (value,) * ndim
    if len(values) != ndim:
        raise InvalidError(f"`{name}` has {len(values)} entries, and the array has {ndim} axes")
    return values


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "shape", None) == ()


class DistArray:
    """An array whose pieces are on the ranks of a communicator. `Comm.array`, `zeros`, `eye`, `distribute` and `read` make one.

    Every rank must do the same with it. As in numpy, `T`, `transpose` and slices are views of the same memory, and all
    else makes a new array. `+`, `-`, `*` and `/` work on each element, with a number or with an array of the same shape
    in any cut. `@` is `rankweave.matmul`.
    """

    # numpy's numbers then leave their operators to this class.
    __array_ufunc__ = None

    def __init__(self, comm: "Comm", padded: Array, cut: Cut, ghosts: Sequence[int] | None = None) -> None:
        """Use the methods of `Comm` instead."""
        self._comm, self._padded, self._cut = comm, padded, cut
        self._ghosts = tuple(ghosts or [0] * len(cut.lengths))

    @staticmethod
    def _join(
        comm: "Comm", piece: Array, axis: int, grid: Sequence[int] | None, ghosts: int | Sequence[int]
    ) -> "DistArray":
        known = facts(piece)
        if type(kind_of(piece)) is Kind and not known.is_on_device:
            piece = as_numpy(piece)
        grid = checked_grid(len(known.shape), comm.size, axis, grid)
        widths = per_axis(ghosts, len(known.shape), "ghosts")
        shape = [length - 2 * width for length, width in zip(known.shape, widths, strict=True)]
        if min(*shape, *widths) < 0:
            raise InvalidError(f"a piece of {known.shape} cannot have {widths} ghost cells at each end")
        comm._native.agree_on(f"array({known.dtype} on a grid of {grid}, with {widths} ghost cells)")
        return DistArray(comm, piece, Cut.joining(comm.all_gather(np.array([shape])).tolist(), grid), widths)

    @property
    def comm(self) -> "Comm":
        """The communicator that it is spread over."""
        return self._comm

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""
        return self._cut.shape

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self._cut.lengths)

    @property
    def size(self) -> int:
        """The number of elements in the whole array."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        """The type of its elements, as the library of its pieces gives that."""
        return self._padded.dtype

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of ranks along each axis."""
        return self._cut.grid

    @property
    def local(self) -> Array:
        """This rank's piece, without ghost cells. It is a view."""
        if not any(self._ghosts):
            return self._padded
        return self._padded[tuple(slice(width, -width or None) for width in self._ghosts)]

    @property
    def padded(self) -> Array:
        """This rank's piece with its ghost cells."""
        return self._padded

    @property
    def slices(self) -> tuple[slice, ...]:
        """Where this rank's piece lies: `a.gather()[a.slices]` equals `a.local`."""
        starts, lengths = self._cut.piece_start(self._comm.rank), self._cut.piece_shape(self._comm.rank)
        return tuple(slice(start, start + length) for start, length in zip(starts, lengths, strict=True))

    def __repr__(self) -> str:
        library = type(self._padded).__module__.partition(".")[0]
        own = ", ".join(f"{part.start}:{part.stop}" for part in self.slices)
        return (
            f"<rankweave.DistArray {self.shape} of {self.dtype} in {library}, on a grid of {self.grid}; "
            f"rank {self._comm.rank} has [{own}]>"
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            "a distributed array does not convert by itself: use its `local` piece, or `gather()`"
        )

    __iter__ = __bool__ = __array__

    @property
    def _native(self) -> _native.Comm:
        return self._comm._native

    @property
    def _kind(self) -> Kind:
        return kind_of(self._padded)

    def _with_ghosts(self, comm: "Comm") -> Distributed:
        if comm is not self._comm:
            raise InvalidError("the array is on another communicator")
        return Distributed(self._padded, self._cut.lengths, self._cut.order, self._ghosts)

    def _like(self, piece: Array) -> "DistArray":
        return DistArray(self._comm, piece, self._cut)

    def transpose(self, *axes: Any) -> "DistArray":
        """A view whose axis `i` is axis `axes[i]` of this one. The default reverses them. Nothing moves."""
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes
        order = [checked_axis(axis, self.ndim) for axis in given or reversed(range(self.ndim))]
        if sorted(order) != list(range(self.ndim)):
            raise InvalidError(f"the axes {tuple(given)} are not a permutation of the array's {self.ndim}")
        piece = self._kind.permute(self._padded, order)
        return DistArray(
            self._comm, piece, self._cut.rearranged(order), [self._ghosts[axis] for axis in order]
        )

    @property
    def T(self) -> "DistArray":
        """A view with the axes reversed. Nothing moves."""
        return self.transpose()

    def _moved(self, cut: Cut) -> "DistArray":
        piece = self._kind.empty(self._native, self._padded, cut.piece_shape(self._comm.rank))
        self._comm._at_once.redistribute(self._with_ghosts(self._comm), distributed(piece, cut))
        return DistArray(self._comm, self._kind.finish(piece), cut)

    @collective
    def redistribute(self, axis: int = 0, *, grid: Sequence[int] | None = None) -> "DistArray":
        """A copy with row-major pieces, cut along `axis` as by numpy's `array_split`, or evenly over `grid[i]` ranks along each axis `i`.

        `a.transpose(1, 2, 0).redistribute(0)` is a slab transpose. To reuse memory, assign: `b[...] = a`.
        """
        return self._moved(Cut.even(self.shape, checked_grid(self.ndim, self._comm.size, axis, grid)))

    @collective
    def gather(self) -> Array:
        """The whole array, on every rank."""
        by_rows = self if self._cut.divided in ((), (0,)) else self.redistribute(0)
        return self._comm.all_gather(by_rows.local)

    @collective
    def exchange_halo(self, periodic: bool | Sequence[bool] = False) -> None:
        """Fills the ghost cells, edges and corners included. Beyond the ends of a `periodic` axis they wrap around, and otherwise stay."""
        self._comm._at_once.exchange_halo(
            self._with_ghosts(self._comm), per_axis(periodic, self.ndim, "periodic")
        )

    def _block(self, indices: Sequence[range]) -> "DistArray":
        """A view of these indices, with all the axes."""
        own = [
            within(wanted, part.start, part.stop - part.start)
            for wanted, part in zip(indices, self.slices, strict=True)
        ]
        piece = self.local[tuple(slice(part.start, part.stop, part.step) for part in own)]
        return DistArray(self._comm, piece, self._cut.selected(indices))

    def _rearranged(self, axes: Sequence[int | None]) -> "DistArray":
        """A view that leaves out the axes of length 1 that are not listed, and has a new one for each None."""
        kept = self.local[tuple(slice(None) if axis in axes else 0 for axis in range(self.ndim))]
        piece = kept[tuple(None if axis is None else slice(None) for axis in axes)]
        return DistArray(self._comm, piece, self._cut.rearranged(axes))

    @collective
    def __getitem__(self, key: Any) -> Any:
        """numpy's basic indexing, with positive steps. It gives a view, unless an integer picks from an axis that is cut.

        Then it gives a copy. A single element comes to every rank, as a Python number.
        """
        indices, axes = select(key, self.shape)
        block, kept = self._block(indices), [axis for axis in axes if axis is not None]
        if not axes:
            return block.gather().item()
        if not set(block._cut.divided) <= set(kept):
            if not kept:
                raise InvalidError("a single element cannot have new axes")
            block = block.redistribute(kept[0])
        return block._rearranged(axes)

    @collective
    def __setitem__(self, key: Any, value: "DistArray | complex") -> None:
        """Overwrites elements with a number, or with an array of their shape in any cut."""
        selection = select(key, self.shape)
        block = self._block(selection.indices)
        if not isinstance(value, DistArray):
            if not _is_number(value):
                raise InvalidError("only a number or a distributed array can be assigned")
            block.local[...] = value
            return
        if facts(value._padded).dtype != facts(self._padded).dtype:
            value = value.astype(facts(self._padded).dtype)
        source = value._spread_over(selection)
        self._comm._at_once.redistribute(source._with_ghosts(self._comm), block._with_ghosts(self._comm))

    def _spread_over(self, selection: Selection) -> "DistArray":
        """This array, which has the shape of a selection, with the axes of the array that was selected from."""
        indices, axes = selection
        shape = tuple(1 if axis is None else len(indices[axis]) for axis in axes)
        if self.shape != shape:
            raise InvalidError(f"an array of {self.shape} cannot be assigned to elements of {shape}")
        if axes == list(range(len(indices))):
            return self
        without_new: DistArray = self[tuple(0 if axis is None else slice(None) for axis in axes)]
        spread: DistArray = without_new[
            tuple(slice(None) if axis in axes else None for axis in range(len(indices)))
        ]
        return spread

    def copy(self) -> "DistArray":
        """A copy in the same cut, with row-major pieces and no ghost cells."""
        return self._like(self._kind.finish(writable_copy(self._native, self.local, self._padded)))

    def astype(self, dtype: Any) -> "DistArray":
        """A copy with elements of another type."""
        return self._like(self._kind.astype(self.local, dtype_name(dtype)))

    def conj(self) -> "DistArray":
        """The complex conjugate."""
        return self._like(self._kind.conjugate(self.local))

    @collective
    def _operand(self, other: Any) -> Array:
        """What meets this rank's piece, of a number or of another array."""
        if not isinstance(other, DistArray):
            return other.item() if isinstance(other, np.generic) else other
        other._with_ghosts(self._comm)
        if other.shape != self.shape:
            raise InvalidError(f"the arrays have different shapes: {self.shape} and {other.shape}")
        aligned = other if other._cut == self._cut else other._moved(self._cut)
        return convert(self._native, aligned.local, self._padded)

    def _combined(self, other: Any, combine: Callable[[Array, Array], Array]) -> "DistArray":
        if not isinstance(other, DistArray) and not _is_number(other):
            raise InvalidError(
                f"a distributed array combines with another or with a number, and not with a {type(other).__name__}"
            )
        return self._like(combine(self.local, self._operand(other)))

    def _updated(self, other: Any, update: Callable[[Array, Array], Array]) -> Self:
        if not self._kind.is_mutable:
            return NotImplemented  # type: ignore[no-any-return]
        # Only numpy minds an operand that overlaps the target, as in `a += a.T` on one rank.
        is_in_place = isinstance(other, DistArray) and other._cut == self._cut
        if is_in_place and _native.overlaps(self._padded, other._padded):
            other = other.copy()
        self._combined(other, update)
        return self

    def __add__(self, other: "DistArray | complex") -> "DistArray":
        return self._combined(other, operator.add)

    def __sub__(self, other: "DistArray | complex") -> "DistArray":
        return self._combined(other, operator.sub)

    def __mul__(self, other: "DistArray | complex") -> "DistArray":
        return self._combined(other, operator.mul)

    def __truediv__(self, other: "DistArray | complex") -> "DistArray":
        return self._combined(other, operator.truediv)

    def __pow__(self, other: "DistArray | complex") -> "DistArray":
        return self._combined(other, operator.pow)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: complex) -> "DistArray":
        return self._combined(other, lambda own, number: number - own)

    def __rtruediv__(self, other: complex) -> "DistArray":
        return self._combined(other, lambda own, number: number / own)

    def __iadd__(self, other: "DistArray | complex") -> Self:
        return self._updated(other, operator.iadd)

    def __isub__(self, other: "DistArray | complex") -> Self:
        return self._updated(other, operator.isub)

    def __imul__(self, other: "DistArray | complex") -> Self:
        return self._updated(other, operator.imul)

    def __itruediv__(self, other: "DistArray | complex") -> Self:
        return self._updated(other, operator.itruediv)

    def __neg__(self) -> "DistArray":
        return self._like(-self.local)

    def __abs__(self) -> "DistArray":
        return self._like(abs(self.local))

    def __matmul__(self, other: "DistArray") -> "DistArray":
        return self._comm._multiply(self, other) if isinstance(other, DistArray) else NotImplemented

    def _summable(self, piece: Array) -> Array:
        return self._kind.astype(piece, "float32") if facts(piece).dtype in ("float16", "bfloat16") else piece

    def _total(self, piece: Array) -> Any:
        own = writable_copy(self._native, self._summable(piece).sum()[None], np.empty(0))
        return self._comm.all_reduce(own).item()

    @collective
    def sum(self) -> Any:
        """The sum of all elements, as a Python number on every rank."""
        return self._total(self.local)

    @collective
    def trace(self) -> Any:
        """The sum of a matrix's diagonal, as a Python number on every rank."""
        if self.ndim != 2:
            raise InvalidError(f"an array of {self.ndim} dimensions has no trace")
        rows, columns = self.slices
        return self._total(self.local.diagonal(rows.start - columns.start))

    @collective
    def norm(self) -> float:
        """The square root of the sum of the squared magnitudes, on every rank. For a matrix that is the Frobenius norm."""
        elements = self._summable(self.local).ravel()
        if facts(elements).dtype.startswith(("int", "uint", "bool")):
            # JAX's `float` is the widest that it has been allowed.
            elements = (
                self._kind.astype(elements, "float64") if self._kind.is_mutable else elements.astype(float)
            )
        own = float(self._kind.xp.linalg.norm(elements)) if len(elements) else 0.0
        norms = self._comm.all_gather(np.array([own]))
        # hypot would let an infinity hide a NaN.
        return math.nan if np.isnan(norms).any() else math.hypot(*norms)
