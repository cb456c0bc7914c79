"""Times a job's reading of chunked datasets, and its writing of a compressed one, beside h5py.

    scripts/python scripts/bench_chunks.py FOLDER [--scale 10] target/release/rankweave

The times are seconds of CPU, on one rank with the CPU back end. Rankweave's are of the whole process, less those of a
job that does nothing. h5py's are the least of several access patterns. It prints JSON lines as `rankweave bench` does.
"""

import argparse
import json
import math
import re
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numpy as np

# h5py's time over Rankweave's should be at least this.
TARGET = 0.5


@dataclass
class Case:
    name: str
    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    compression: str | None


def cases(scale: int, only: str) -> list[Case]:
    """Those whose names match the pattern `only`."""
    tall, long = 20_000 * scale, 600_000 * scale
    every = [
        Case("column chunks, gzip", (4 * tall, 1000), (4 * tall, 1), "gzip"),
        Case("column chunks", (tall, 1000), (tall, 1), None),
        Case("row chunks", (long, 8), (1, 8), None),
        Case("square chunks, gzip", (tall, 1000), (256, 256), "gzip"),
        Case("one chunk, gzip", (tall, 1000), (tall, 1000), "gzip"),
        Case("time series as a matrix, gzip", (tall, 25, 40), (tall, 1, 1), "gzip"),
    ]
    return [case for case in every if re.search(only, case.name)]


def open_tuned(path: Path, mode: str, case: Case) -> h5py.File:
    """With room in the cache for a chunk. Without that, HDF5 may move its elements one at a time."""
    return h5py.File(path, mode, rdcc_nbytes=max(1 << 20, 8 * math.prod(case.chunk)))


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def job_seconds(folder: Path, command: str, step: str, output: str = "") -> float:
    """Runs a job of one step."""
    head = f"[output]\nfile = 'out.h5'\n{output}\n[[step]]\nresult = '/A'\nverify = false\n"
    (folder / "job.toml").write_text(head + step)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    arguments = [command, "run", str(folder / "job.toml"), "--set", "runtime.backend=cpu"]
    subprocess.run(arguments, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def bands(case: Case, chunks: int) -> list[slice]:
    """Ranges of rows that are so many chunks high."""
    height = chunks * case.chunk[0]
    return [slice(first, first + height) for first in range(0, case.shape[0], height)]


def store(path: Path, case: Case, **more: object) -> Callable[[], None]:
    """Makes the data, and returns the work of writing it."""
    data = np.random.default_rng(1).integers(0, 9, case.shape, "i1").astype("f8")

    def write() -> None:
        with open_tuned(path, "w", case) as file:
            dataset = file.create_dataset(
                "A", case.shape, "f8", chunks=case.chunk, compression=case.compression, **more
            )
            for rows in bands(case, 1024):
                dataset[rows] = data[rows]

    return write


def best_read(path: Path, case: Case) -> float:
    def read(chunks: int) -> None:
        with open_tuned(path, "r", case) as file:
            dataset, data = file["A"], np.empty(case.shape)
            for rows in bands(case, chunks):
                dataset.read_direct(data, rows, rows)

    return min(cpu_seconds(partial(read, chunks)) for chunks in (64, 1024, 8192))


def report(case: str, ours: float, theirs: float) -> None:
    verdict = {"target": TARGET, "missed": theirs / ours < TARGET}
    print(json.dumps({"case": case, "seconds": ours, "baselines": {"h5py": theirs}, **verdict}), flush=True)


def times_vector(a: str, cols: int) -> str:
    """A step that does little more than load the source `a`."""
    return f"op = 'gemm'\na = {a}\nb = {{ random = [{cols}, 1] }}\nsave = false"


def measure(folder: Path, command: str, scale: int, only: str) -> None:
    idle = min(job_seconds(folder, command, times_vector("{ identity = 1 }", 1)) for _ in range(3))
    for case in cases(scale, only):
        store(folder / "in.h5", case)()
        rows, cols = case.shape[0], math.prod(case.shape[1:])
        step = times_vector(f"{{ file = 'in.h5', dataset = '/A', shape = [{rows}, {cols}] }}", cols)
        ours = min(job_seconds(folder, command, step) for _ in range(3)) - idle
        report(f"read {rows}x{cols}, {case.name}", ours, best_read(folder / "in.h5", case))

    if only:
        return
    rows = 20_000 * scale
    store(folder / "in.h5", Case("", (rows, 1000), (rows, 1000), None))()
    move = f"op = 'alltoallv'\nsend = {{ file = 'in.h5', dataset = '/A' }}\ncounts = [[{rows}]]\n"
    ours = job_seconds(folder, command, move, "compression = 'gzip'")
    ours -= job_seconds(folder, command, move + "save = false")
    write = store(folder / "peer.h5", Case("", (rows, 1000), (131, 1000), "gzip"), shuffle=True)
    report(f"write {rows}x1000, gzip", ours, cpu_seconds(write))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("command")
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--only", default="", help="a pattern for the names of the cases")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        measure(Path(folder), arguments.command, arguments.scale, arguments.only)


if __name__ == "__main__":
    main()
