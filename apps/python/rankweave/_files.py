"""HDF5 files."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from . import _native
from ._array import DistArray, Distributed, distributed
from ._cut import Cut, checked_axis, checked_grid
from ._errors import InvalidError
from ._index import as_text
from ._kinds import Array, dtype_name, facts, kind_of, writable_copy

if TYPE_CHECKING:
    from ._comm import Comm

Path: TypeAlias = str | os.PathLike[str]
Attributes: TypeAlias = Mapping[str, Mapping[str, Any]]

# h5py's default.
GZIP_LEVEL = 4


class Dataset(NamedTuple):
    """What a file is to get, as the compiled part takes it."""

    name: str
    array: Distributed | None = None
    scalar: Array | None = None
    slice: str | None = None
    is_appended: bool = False
    axis: int | None = None
    chunks: Sequence[int] | None = None
    gzip: int | None = None


def _dataset(comm: "Comm", name: str, value: Any) -> Dataset:
    if isinstance(value, DistArray):
        return Dataset(name, array=value._with_ghosts(comm))
    if isinstance(value, (int, float, complex, np.generic, list, tuple)):
        value = np.asarray(value)
    shape = facts(value).shape
    if not shape:
        return Dataset(name, scalar=writable_copy(comm._native, value, np.empty(0)))
    # Rank 0 has all the rows.
    lengths = [(shape[0], *[0] * (comm.size - 1)), *((length,) for length in shape[1:])]
    return Dataset(name, array=distributed(value if comm.rank == 0 else value[:0], Cut.of(lengths)))


def write(
    comm: "Comm",
    path: Path,
    datasets: Mapping[str, Any],
    *,
    is_addition: bool,
    attributes: Attributes | None,
    compression: str | int | None,
    chunks: Sequence[int] | None,
    index: Any = None,
    is_appended: bool = False,
    axis: int | None = None,
) -> None:
    if isinstance(compression, str) and compression != "gzip":
        raise InvalidError(f'`compression` is "gzip" or a level from 0 to 9, and not "{compression}"')
    gzip = GZIP_LEVEL if isinstance(compression, str) else compression
    listed = []
    for name, value in datasets.items():
        dataset = _dataset(comm, name, value)._replace(is_appended=is_appended)
        if dataset.array is not None:
            along = None if axis is None else checked_axis(axis, len(dataset.array.lengths))
            dataset = dataset._replace(
                slice=None if index is None else as_text(index), axis=along, chunks=chunks, gzip=gzip
            )
        elif index is not None or axis is not None:
            raise InvalidError(f"{name} is a scalar, which takes no `index` and no `axis`")
        listed.append(dataset)
    entries = [
        (holder, key, value.tolist() if hasattr(value, "tolist") else value)
        for holder, values in (attributes or {}).items()
        for key, value in values.items()
    ]
    # Each array is a collective call of its own, so the lists have to be compared first.
    comm._native.agree_on(f"write({list(datasets)})")
    _native.write_file(comm._native, path, listed, entries, is_addition)


def _numpy_name(name_in_jobs: str) -> str:
    """For instance "uint8" for "u8"."""
    prefix = {"i": "int", "u": "uint"}.get(name_in_jobs[0])
    return prefix + name_in_jobs[1:] if prefix else dtype_name(name_in_jobs)


def read(
    comm: "Comm",
    path: Path,
    dataset: str,
    axis: int,
    grid: Sequence[int] | None,
    index: Any,
    dtype: Any,
    like: Array | None,
    out: DistArray | None,
) -> Any:
    native, text = comm._native, "" if index is None else as_text(index)
    if out is not None:
        _native.read_array(native, path, dataset, text, out._with_ghosts(comm))
        return out
    shape, stored = _native.dataset_contents(native, path, dataset, text)
    if stored is None and dtype is None:
        raise InvalidError(f"{dataset} in {path} does not hold numbers")
    name = _numpy_name(str(stored)) if dtype is None else dtype_name(dtype)
    if not shape:
        value = np.empty((), name)
        _native.read_scalar(native, path, dataset, text, value)
        return value.item()
    like = np.empty(0) if like is None else like.padded if isinstance(like, DistArray) else like
    cut, kind = Cut.even(shape, checked_grid(len(shape), comm.size, axis, grid)), kind_of(like)
    piece = kind.empty(native, like, cut.piece_shape(comm.rank), name)
    _native.read_array(native, path, dataset, text, distributed(piece, cut))
    return DistArray(comm, kind.finish(piece), cut)
