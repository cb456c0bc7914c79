"""What the tests of the Python module share. All ranks of one mpirun run the files named test_*.py together.

RANKWEAVE_TEST_BACKENDS and RANKWEAVE_TEST_TRANSPORTS are as for the other tests. Each test runs once with each array library,
and is skipped for one that is missing. With a GPU back end the arrays are on the GPU, except numpy's.
"""

import functools
import importlib.util
import itertools
import os
import shutil
import tempfile
import unittest
import zlib
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_ENABLE_X64", "true")

import ml_dtypes
import numpy as np
import rankweave
from rankweave import _native

ROOT = Path(__file__).resolve().parents[2]
BACKENDS = os.environ.get("RANKWEAVE_TEST_BACKENDS", "cpu,strict").split(",")
TRANSPORTS = os.environ.get("RANKWEAVE_TEST_TRANSPORTS", "ipc,mpi,mixed").split(",")
HAS_GPU = bool({"cuda", "hip"} & set(BACKENDS))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
if not HAS_GPU:
    os.environ["JAX_PLATFORMS"] = "cpu"


class Numpy:
    """Makes a library's arrays from numpy's, and back."""

    name, is_mutable, has_views = "numpy", True, True

    def make(self, comm, values):
        return np.array(values)

    def values(self, comm, array):
        return np.array(array)

    def suits(self, comm):
        return True

    def place(self, array):
        return type(array), str(getattr(array, "device", ""))

    def on_device(self, comm):
        return comm.backend == "cpu" or self.name != "numpy" and HAS_GPU or self.name == "buffer"


class Buffer(Numpy):
    """Rankweave's own arrays, which alone can be on the strict device."""

    name, has_views = "buffer", False

    def make(self, comm, values):
        values = np.asarray(values)
        array = _native.allocate(comm._native, values.shape, values, True)
        _native.copy(comm._native, values, array)
        return array

    def values(self, comm, array):
        values = np.empty(array.shape, array.dtype)
        _native.copy(comm._native, array, values)
        return values

    def suits(self, comm):
        return comm.backend != "cpu"


class Foreign(Numpy):
    def suits(self, comm):
        return comm.backend in ("cuda", "hip") if HAS_GPU else comm.backend == "cpu"

    @property
    def module(self):
        return importlib.import_module(self.name)


class Cupy(Foreign):
    name = "cupy"

    def make(self, comm, values):
        return self.module.array(np.asarray(values))

    def values(self, comm, array):
        return array.get()

    def suits(self, comm):
        return comm.backend in ("cuda", "hip")


class Torch(Foreign):
    name = "torch"

    def make(self, comm, values):
        values = np.array(values)
        is_brain = values.dtype == BFLOAT16
        tensor = self.module.from_numpy(values.view(np.int16) if is_brain else values)
        return (tensor.view(self.module.bfloat16) if is_brain else tensor).to("cuda" if HAS_GPU else "cpu")

    def values(self, comm, array):
        if array.dtype == self.module.bfloat16:
            return array.float().cpu().numpy().astype(BFLOAT16)
        return array.detach().cpu().numpy().copy()


class Jax(Foreign):
    name, is_mutable, has_views = "jax", False, False

    def make(self, comm, values):
        return self.module.device_put(np.array(values))


LIBRARIES = [Numpy(), Buffer(), Cupy(), Torch(), Jax()]


def is_installed(name):
    return name == "buffer" or importlib.util.find_spec(name) is not None


@functools.cache
def comms():
    """One for each back end with each transport."""
    mixed = {"mixed": {"pretend_nodes": 2}, "mixed-nccl": {"pretend_nodes": 2, "between_nodes": "nccl"}}
    return [
        rankweave.Comm(backend=backend, timeout="60s", **mixed.get(transport, {"transport": transport}))
        for backend, transport in itertools.product(BACKENDS, TRANSPORTS)
    ]


class Case:
    """A communicator with a library, and random numbers that all ranks share."""

    def __init__(self, test, comm, library):
        self.test, self.comm, self.library = test, comm, library
        self.rank, self.size = comm.rank, comm.size
        self.rng = np.random.default_rng(
            [zlib.crc32(test.id().encode()), int(os.environ.get("RANKWEAVE_TEST_SEED", "0"))]
        )

    def random(self, shape, dtype="f8"):
        if np.dtype(dtype).kind in "iub":
            return self.rng.integers(0, 2 if np.dtype(dtype).kind == "b" else 20, shape).astype(dtype)
        real, imaginary = self.rng.standard_normal((2, *shape))
        return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)

    def make(self, values):
        return self.library.make(self.comm, values)

    def values(self, array):
        """It also checks that the array is of the library, and on its device."""
        self.test.assertEqual(self.library.place(array), self.library.place(self.make(np.zeros(1))))
        return self.library.values(self.comm, array)

    def assert_same(self, array, expected):
        """NaN fails."""
        found = self.values(array)
        self.test.assertEqual((found.dtype, found.shape), (expected.dtype, expected.shape))
        self.test.assertTrue((found == expected).all(), f"\n{found}\n{expected}")

    def assert_close(self, array, expected, dtype="f8", roundings=50):
        found = self.values(array)
        self.test.assertEqual((found.dtype, found.shape), (np.dtype(dtype), expected.shape))
        limit = roundings * float(ml_dtypes.finfo(dtype).eps) * np.abs(expected).max(initial=0)
        self.test.assertLessEqual(np.abs(found.astype("c16") - expected).max(initial=0), limit)

    def assert_refused(self, words, call, error=rankweave.InvalidError):
        """All ranks raise one error with these words, and the communicator still works."""
        with self.test.assertRaises(error) as caught:
            call()
        self.test.assertIn(words, str(caught.exception))
        messages = self.comm.all_gather(zlib.crc32(str(caught.exception).encode()))
        self.test.assertEqual(len(set(messages.tolist())), 1, caught.exception)

    def folder(self):
        """A temporary one that all ranks share."""
        name = np.zeros(200, "u1")
        if self.rank == 0:
            own = tempfile.mkdtemp().encode()
            name[: len(own)] = list(own)
            self.test.addCleanup(shutil.rmtree, own)
        self.test.addCleanup(self.comm.barrier)
        return Path(bytes(self.comm.broadcast(name)).rstrip(b"\0").decode())


def each(*names, all_routes=True):
    """Marks a test that takes a `Case`. It runs with the libraries of these names, or with all."""

    def mark(method):
        method.libraries = [library for library in LIBRARIES if not names or library.name in names]
        method.all_routes = all_routes
        return method

    return mark


WITH_ARITHMETIC = ("numpy", "cupy", "torch", "jax")
MUTABLE = ("numpy", "buffer", "cupy", "torch")
WITH_VIEWS = ("numpy", "cupy", "torch")


class Test(unittest.TestCase):
    def __init_subclass__(cls):
        for name, method in list(vars(cls).items()):
            if hasattr(method, "libraries"):
                delattr(cls, name)
                for library in method.libraries:
                    setattr(cls, f"{name}_in_{library.name}", _test_of(method, library))


def _test_of(method, library):
    @unittest.skipUnless(is_installed(library.name), f"{library.name} is not installed")
    def test(self):
        # Routes are the same for all libraries, so the slow ones take only the first.
        has_all = method.all_routes and library.name in ("numpy", "buffer", "torch")
        suited = [comm for comm in comms()[:: 1 if has_all else len(TRANSPORTS)] if library.suits(comm)]
        if not suited:
            self.skipTest(f"no back end of {BACKENDS} takes these arrays")
        for comm in suited:
            method(self, Case(self, comm, library))

    return test
