"""Times the writing and reading of arrays in the chunkings of bench_chunks.py, beside h5py.

    scripts/python scripts/bench_array_files.py FOLDER [--scale 10] target/release/librankweave.so

It calls the C library on numpy's memory, as one rank of Open MPI. The times are seconds of CPU, and both sides flush what
they write. h5py's are the least of several access patterns. It prints JSON lines as `rankweave bench` does.
"""

import argparse
import ctypes
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from bench_chunks import Case, bands, best_read, cases, cpu_seconds, open_tuned, report
from numpy.typing import NDArray

# Of rankweave.h.
F64, MAX_DIMENSIONS = 2, 15
OPEN_MPI_WORLD = 0
Numbers = ctypes.c_int64 * MAX_DIMENSIONS


class Section(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dimensions", ctypes.c_int64),
        ("shape", Numbers),
        ("strides", Numbers),
    )


class Library:
    def __init__(self, path: Path) -> None:
        self.functions, self.context = ctypes.CDLL(str(path)), ctypes.c_void_p()
        self.functions.rankweave_error_message.restype = ctypes.c_char_p
        self.functions.MPI_Init(None, None)
        self.call("init_fortran", OPEN_MPI_WORLD, b"backend=cpu", ctypes.byref(self.context))

    def call(self, name: str, *arguments: object) -> None:
        if self.functions[f"rankweave_{name}"](*arguments) != 0:
            raise SystemExit(self.functions.rankweave_error_message().decode())

    def array(self, data: NDArray[np.float64]) -> ctypes.c_void_p:
        piece = Section(data.ctypes.data, data.ndim, Numbers(*data.shape), Numbers(*data.strides))
        handle, grid = ctypes.c_void_p(), (ctypes.c_int * data.ndim)(*[1] * data.ndim)
        self.call("array_create", self.context, F64, ctypes.byref(piece), grid, None, ctypes.byref(handle))
        return handle

    def write(self, path: Path, case: Case, data: NDArray[np.float64]) -> None:
        array, file = self.array(data), ctypes.c_void_p()
        self.call("file_begin", self.context, bytes(path), ctypes.byref(file))
        self.call("file_with_array", file, b"A", array)
        self.call("file_chunks", file, data.ndim, Numbers(*case.chunk))
        if case.compression:
            self.call("file_gzip", file, 4)
        self.call("file_write", file)
        self.call("array_destroy", array)

    def read(self, path: Path, case: Case) -> NDArray[np.float64]:
        data = np.empty(case.shape)
        array = self.array(data)
        self.call("read_array", self.context, bytes(path), b"A", None, array)
        self.call("array_destroy", array)
        return data

    def close(self) -> None:
        self.call("destroy", self.context)
        self.functions.MPI_Finalize()


def write_with_h5py(path: Path, case: Case, data: NDArray[np.float64], chunks: int) -> None:
    with open_tuned(path, "w", case) as file:
        storage = {"chunks": case.chunk, "compression": case.compression, "shuffle": bool(case.compression)}
        dataset = file.create_dataset("A", case.shape, "f8", **storage)
        for rows in bands(case, chunks):
            dataset.write_direct(data, rows, rows)
    with path.open("rb") as written:
        os.fsync(written.fileno())


def measure(folder: Path, library: Library, case: Case) -> None:
    data = np.random.default_rng(1).integers(0, 9, case.shape, "i1").astype("f8")
    ours, theirs = folder / "ours.h5", folder / "theirs.h5"
    name = f"{'x'.join(map(str, case.shape))}, {case.name}"
    # Bands that are higher than the dataset are all the same pattern.
    heights = {min(chunks, -(-case.shape[0] // case.chunk[0])) for chunks in (64, 1024)}
    baseline = min(cpu_seconds(partial(write_with_h5py, theirs, case, data, chunks)) for chunks in heights)
    report(
        f"write {name}", min(cpu_seconds(partial(library.write, ours, case, data)) for _ in heights), baseline
    )
    seconds = min(cpu_seconds(partial(library.read, theirs, case)) for _ in range(3))
    report(f"read {name}", seconds, best_read(theirs, case))
    if not np.array_equal(library.read(ours, case), data):
        raise SystemExit("what was written does not come back")
    ours.unlink()
    theirs.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("library", type=Path)
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--only", default="", help="a pattern for the names of the cases")
    arguments = parser.parse_args()
    library = Library(arguments.library.resolve())
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for case in cases(arguments.scale, arguments.only):
            measure(Path(folder), library, case)
    library.close()


if __name__ == "__main__":
    main()
