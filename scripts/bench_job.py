"""Times a whole job that multiplies two matrices from a file into another, beside a script of h5py and CuPy.

    scripts/python scripts/bench_job.py FOLDER [--size 16384] [--backend cuda] target/release/rankweave

Each is one process, timed from its start to its end. Both read from the page cache, and flush their output to the disk. With
`--backend cpu` the script multiplies with numpy. It prints a JSON line as `rankweave bench` does.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

# The script's time over Rankweave's should be at least this, on a GPU at the default size.
TARGET = 3.0
JOB = """
[output]
file = "ours.h5"
[[step]]
op = "gemm"
a = { file = "in.h5", dataset = "/A" }
b = { file = "in.h5", dataset = "/B" }
result = "/C"
"""
SCRIPT = """
import os, h5py, {module} as xp
with h5py.File("in.h5") as file:
    c = xp.asarray(file["A"][()]) @ xp.asarray(file["B"][()])
with h5py.File("theirs.h5", "w") as file:
    file["C"] = c{to_host}
os.fsync(os.open("theirs.h5", os.O_RDONLY))
"""


def seconds_of(command: list[str], folder: Path) -> float:
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def compare_and_remove(folder: Path) -> None:
    with h5py.File(folder / "ours.h5") as ours, h5py.File(folder / "theirs.h5") as theirs:
        if not np.allclose(ours["C"][::37], theirs["C"][::37], rtol=1e-11, atol=0):
            raise SystemExit("the two products differ")
    (folder / "ours.h5").unlink()
    (folder / "theirs.h5").unlink()
    os.sync()


def measure(folder: Path, command: Path, size: int, backend: str, repeats: int) -> None:
    with h5py.File(folder / "in.h5", "w") as file:
        for seed, name in enumerate("AB"):
            file[name] = np.random.default_rng(seed).random((size, size))
    os.sync()
    (folder / "job.toml").write_text(JOB)
    module = "numpy" if backend == "cpu" else "cupy"
    job = [str(command), "run", "job.toml", "--set", f"runtime.backend={backend}"]
    script = [
        sys.executable,
        "-c",
        SCRIPT.format(module=module, to_host="" if backend == "cpu" else ".get()"),
    ]
    times = []
    for _ in range(1 + repeats):
        times.append((seconds_of(job, folder), seconds_of(script, folder)))
        compare_and_remove(folder)
    # The first run of each compiles kernels.
    ours, theirs = (statistics.median(column) for column in zip(*times[1:], strict=True))
    row = {
        "case": f"a job of {size}^3 from and to files",
        "seconds": ours,
        "baselines": {f"h5py and {module}": theirs},
    }
    print(json.dumps({**row, "target": TARGET, "missed": theirs / ours < TARGET}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("command", type=Path)
    parser.add_argument("--size", type=int, default=16384)
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        measure(
            Path(folder), arguments.command.resolve(), arguments.size, arguments.backend, arguments.repeats
        )


if __name__ == "__main__":
    main()
