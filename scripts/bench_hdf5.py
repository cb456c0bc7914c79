"""Times a job's reading and writing of one contiguous dataset, beside h5py on the same file.

    scripts/python scripts/bench_hdf5.py FOLDER [--gib 2] -- [mpirun -n 2] target/release/rankweave

With CUDA_VISIBLE_DEVICES="" the data goes to host memory, and otherwise to the GPU.
Both read from the page cache, and write without waiting for the disk. It prints JSON lines as `rankweave bench` does.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

WIDTH = 4096
JOB = """
[output]
file = "out.h5"
[[step]]
op = "alltoallv"
send = {{ file = "in.h5", dataset = "/A" }}
counts = {counts}
result = "/A"
verify = false
"""


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    _kept = work()
    return time.perf_counter() - start


def measure(folder: Path, rows: int, command: list[str], repeats: int) -> None:
    data = np.random.default_rng(1).random((rows, WIDTH))

    def write(name: str) -> None:
        with h5py.File(folder / name, "w") as file:
            file["A"] = data

    def read(name: str) -> object:
        with h5py.File(folder / name) as file:
            return file["A"][()]

    def ask(*arguments: str) -> str:
        return subprocess.run(
            [*command, *arguments, "--json"], check=True, capture_output=True, text=True
        ).stdout

    write("in.h5")
    ranks = json.loads(ask("info"))["size"]
    counts = np.diag([len(part) for part in np.array_split(range(rows), ranks)]).tolist()
    (folder / "job.toml").write_text(JOB.format(counts=counts))
    times: dict[str, list[tuple[float, float]]] = {"read": [], "write": []}
    for _ in range(repeats):
        step = json.loads(ask("run", str(folder / "job.toml")))["steps"][0]
        if not (read("out.h5") == data).all():
            raise SystemExit("the output differs from the input")
        (folder / "out.h5").unlink()
        times["read"].append((step["read_seconds"], timed(lambda: read("in.h5"))))
        times["write"].append((step["write_seconds"], timed(lambda: write("peer.h5"))))
        (folder / "peer.h5").unlink()
    for verb, pairs in times.items():
        ours, theirs = (statistics.median(column) for column in zip(*pairs, strict=True))
        case = f"{verb} {data.nbytes} bytes of HDF5 on {ranks} ranks"
        print(json.dumps({"case": case, "seconds": ours, "baselines": {"h5py": theirs}}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        measure(Path(folder), int(arguments.gib * 2**30) // (8 * WIDTH), arguments.command, arguments.repeats)


if __name__ == "__main__":
    main()
