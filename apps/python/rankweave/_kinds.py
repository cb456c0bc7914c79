"""What differs between the array libraries. None of them is imported before the program has given one of its arrays."""

import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _native

Array: TypeAlias = Any
"""An array of numpy, CuPy, PyTorch or JAX, or anything else with DLPack, a buffer or an array interface."""

Shape: TypeAlias = Sequence[int]

# From this size on a numpy result is in Rankweave's memory. That is reused, so it costs no page faults, and other ranks of the node
# can map it.
LEAST_SHARED_BYTES = 128 << 10
# Rows that are only received gain nothing by being mapped, and below this size malloc reuses memory too.
LEAST_SHARED_TO_RECEIVE = 32 << 20


class Facts(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    is_on_device: bool
    is_contiguous: bool


def facts(array: Array) -> Facts:
    return Facts(*_native.describe(array))


_NAMES_IN_JOBS = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "c64": "complex64",
    "c128": "complex128",
}


def dtype_name(dtype: Any) -> str:
    """numpy's name for a type of any library, or for a name that a job uses."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    # numpy knows bfloat16 only after ml_dtypes has been imported.
    if isinstance(dtype, str) and dtype in (*_NAMES_IN_JOBS, "bfloat16"):
        return _NAMES_IN_JOBS.get(dtype, dtype)
    return str(np.dtype(dtype).name)


class Kind:
    """Arrays of a library that has no kind of its own. Results are numpy's on the host, and `Buffer`s on a device."""

    is_mutable = True
    module = "numpy"

    @property
    def xp(self) -> Any:
        """The module with numpy's functions for such arrays."""
        return importlib.import_module(self.module)

    def empty(self, comm: _native.Comm, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        """Memory beside `like`, and of its type by default. `finish` makes a result of it, once it has been written."""
        known = facts(like)
        if known.is_on_device:
            return _native.allocate(comm, shape, dtype or like, True)
        return _numpy_empty(comm, shape, np.dtype(dtype) if dtype else as_numpy(like).dtype)

    def empty_to_receive(self, comm: _native.Comm, like: Array, shape: Shape) -> Array:
        """As `empty`, for the output of an exchange."""
        return self.empty(comm, like, shape)

    def finish(self, written: Array) -> Array:
        return written

    def astype(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype)

    def permute(self, array: Array, axes: Shape) -> Array:
        return array.transpose(axes)

    def conjugate(self, array: Array) -> Array:
        return array.conj()

    def current_stream(self, array: Array) -> int | None:
        """The handle of the stream that takes the library's next work on `array`, if it has such a notion."""
        return None


def as_numpy(array: Array) -> Array:
    """A view of any array in host memory."""
    if hasattr(array, "__array_interface__"):
        return np.asarray(array)
    return np.from_dlpack(array) if hasattr(array, "__dlpack_device__") else np.asarray(memoryview(array))


def _numpy_empty(comm: _native.Comm, shape: Shape, dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size < LEAST_SHARED_BYTES:
        return np.empty(shape, dtype)
    memory: Any = _native.allocate(comm, [size], "uint8", False)
    return np.ndarray(shape, dtype, memory)


def numpy_to_receive(comm: _native.Comm, like: Array, shape: Shape) -> Array:
    dtype = like.dtype
    if math.prod(shape) * dtype.itemsize < LEAST_SHARED_TO_RECEIVE:
        return np.empty(shape, dtype)
    return _numpy_empty(comm, shape, dtype)


class Numpy(Kind):
    empty_to_receive = staticmethod(numpy_to_receive)

    def empty(self, comm: _native.Comm, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        return _numpy_empty(comm, shape, np.dtype(dtype) if dtype else like.dtype)


class Cupy(Kind):
    module = "cupy"

    def __init__(self) -> None:
        self._cupy = self.xp

    def empty(self, comm: _native.Comm, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        with like.device:
            return self._cupy.empty(shape, dtype or like.dtype)

    def current_stream(self, array: Array) -> int | None:
        return int(self._cupy.cuda.get_current_stream(array.device.id).ptr)


class Torch(Kind):
    module = "torch"

    def empty(self, comm: _native.Comm, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        return like.new_empty(shape, dtype=getattr(self.xp, dtype)) if dtype else like.new_empty(shape)

    def astype(self, array: Array, dtype: str) -> Array:
        return array.to(getattr(self.xp, dtype), copy=True)

    def permute(self, array: Array, axes: Shape) -> Array:
        return array.permute(axes)

    def conjugate(self, array: Array) -> Array:
        return array.conj_physical()

    def current_stream(self, array: Array) -> int | None:
        return int(self.xp.cuda.current_stream(array.device).cuda_stream)


class Jax(Kind):
    """Its arrays cannot be written, so a result is in Rankweave's memory, which JAX takes over."""

    is_mutable = False
    module = "jax.numpy"

    def empty(self, comm: _native.Comm, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        return _native.allocate(comm, shape, dtype or like, facts(like).is_on_device)

    def finish(self, written: Array) -> Array:
        return self.xp.from_dlpack(written)


_PACKAGES: dict[str, type[Kind]] = {"numpy": Numpy, "cupy": Cupy, "torch": Torch, "jax": Jax, "jaxlib": Jax}
_KINDS: dict[type, Kind] = {}


def kind_of(array: Array) -> Kind:
    kind = _KINDS.get(type(array))
    if kind is None:
        packages = (base.__module__.partition(".")[0] for base in type(array).__mro__)
        kind = _KINDS[type(array)] = next((_PACKAGES[name] for name in packages if name in _PACKAGES), Kind)()
    return kind


def writable_copy(comm: _native.Comm, array: Array, like: Array) -> Array:
    """A contiguous copy beside `like`, for its kind to `finish`."""
    known, wanted = facts(array), facts(like)
    copy = kind_of(like).empty(comm, like, known.shape, None if known.dtype == wanted.dtype else known.dtype)
    _native.copy(comm, array, copy)
    return copy


def convert(comm: _native.Comm, array: Array, like: Array) -> Array:
    """`array` as one of the kind of `like`, on its device. It is copied unless it is that already."""
    if type(kind_of(array)) is type(kind_of(like)) and facts(array).is_on_device == facts(like).is_on_device:
        return array
    return kind_of(like).finish(writable_copy(comm, array, like))


def counts_list(comm: _native.Comm, counts: Sequence[int] | Array) -> list[int]:
    if isinstance(counts, (list, tuple, range)):
        return list(counts)
    if isinstance(counts, np.ndarray):
        listed: list[int] = counts.tolist()
        return listed
    return _native.integers(comm, counts)


def counts_like(comm: _native.Comm, counts: list[int], like: Sequence[int] | Array) -> Array:
    """A list, or an array of the kind and type of `like`."""
    if isinstance(like, (list, tuple, range)):
        return counts
    if isinstance(like, np.ndarray):
        return np.array(counts, like.dtype if like.itemsize >= 4 else np.int64)
    return convert(comm, np.array(counts, facts(like).dtype), like)
