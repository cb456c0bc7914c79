"""Runs the benchmarks with two builds of the command in turn, and says where the second is slower.

    scripts/python scripts/compare_builds.py OLD/rankweave NEW/rankweave [--backend cuda] [--only alltoallv]

A case's slowdown is the median, over the rounds, of the new time divided by the old. The exit status is 1 if
any is above the limit. Give the same build twice to see how much of that is noise.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
LIMIT = 1.05


@dataclass
class Benchmark:
    ranks: int
    # What follows `rankweave bench`, or "hdf5" for bench_hdf5.py.
    arguments: str


CPU_SIZES = "--size 128,8KiB,128KiB,2MiB,32MiB --repeats 5"
ON_THE_CPU = [
    Benchmark(2, f"alltoallv {CPU_SIZES}"),
    Benchmark(2, f"alltoallv {CPU_SIZES} --own-memory"),
    Benchmark(2, f"alltoallv {CPU_SIZES} --unprepared"),
    Benchmark(2, f"alltoallv {CPU_SIZES} --own-memory --unprepared"),
    Benchmark(2, f"alltoallv {CPU_SIZES} --set runtime.transport=mpi"),
    Benchmark(2, "group --repeats 9"),
    Benchmark(2, "gemm --size 1024 --repeats 5"),
    Benchmark(2, "gemm --size 256x256x16384 --transa --repeats 5"),
    Benchmark(1, "scatter --size 128MiB --repeats 3 --set runtime.devices=[0,0]"),
    Benchmark(1, "plan"),
    Benchmark(1, "hdf5"),
]
GPU_SIZES = "--size 4KiB,1MiB,64MiB --repeats 5"
ON_A_GPU = [
    Benchmark(4, f"alltoallv {GPU_SIZES}"),
    Benchmark(4, f"alltoallv {GPU_SIZES} --unprepared"),
    Benchmark(4, f"alltoallv {GPU_SIZES} --set runtime.transport=mpi"),
    Benchmark(4, f"alltoallv {GPU_SIZES} --set runtime.transport=nccl"),
    Benchmark(4, "group --size 1KiB --repeats 3"),
    Benchmark(4, "gemm --size 8192 --repeats 3 --baselines none"),
    Benchmark(1, "gemm --size 8192 --repeats 3 --baselines none --memory pinned"),
    Benchmark(1, "gemm --size 8192 --repeats 3 --baselines none --memory pageable"),
    Benchmark(1, "scatter --size 512MiB --repeats 3 --set runtime.devices=[0,0,0,0]"),
    Benchmark(1, "hdf5"),
]


@dataclass
class Times:
    """The seconds that one case took in each round."""

    old: list[float] = field(default_factory=list)
    new: list[float] = field(default_factory=list)


def measure(benchmark: Benchmark, build: str, backend: str) -> dict[str, float]:
    """The seconds for each of the benchmark's cases."""
    launch = [str(SCRIPTS / "local-mpirun"), "-n", str(benchmark.ranks), build]
    if benchmark.arguments == "hdf5":
        options = ["--gib", "0.25", "--repeats", "3", "--"]
        command = [sys.executable, str(SCRIPTS / "bench_hdf5.py"), tempfile.gettempdir(), *options, *launch]
    elif benchmark.arguments == "plan":
        command = [*launch, "bench", "plan", "--json"]
    else:
        settings = ["--set", f"runtime.backend={backend}"]
        command = [*launch, "bench", *benchmark.arguments.split(), *settings, "--json"]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    results = [json.loads(line) for line in lines if line.startswith("{")]
    if not results:
        raise SystemExit(f"{' '.join(command)} gave no result")
    return {result["case"]: result["seconds"] for result in results}


def compare(benchmark: Benchmark, old: str, new: str, backend: str, rounds: int) -> bool:
    """Prints a line for each case. True if all are within the limit."""
    cases: dict[str, Times] = defaultdict(Times)
    for number in range(rounds):
        # The builds take turns to go first, in case going first is an advantage.
        for is_new in (False, True) if number % 2 == 0 else (True, False):
            for case, seconds in measure(benchmark, new if is_new else old, backend).items():
                (cases[case].new if is_new else cases[case].old).append(seconds)
    print(f"{benchmark.arguments}, ranks: {benchmark.ranks}")
    is_within_limit = True
    for case, times in cases.items():
        slowdown = statistics.median(new / old for old, new in zip(times.old, times.new, strict=True))
        is_within_limit &= slowdown <= LIMIT
        medians = (
            f"{statistics.median(times.old) * 1e6:12.2f} µs {statistics.median(times.new) * 1e6:12.2f} µs"
        )
        print(f"  {slowdown:5.2f} {'' if slowdown <= LIMIT else 'SLOWER':6} {medians}  {case}", flush=True)
    return is_within_limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("--backend", choices=["cpu", "cuda", "hip"], default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="a regular expression for the benchmarks' arguments")
    given = parser.parse_args()
    benchmarks = ON_THE_CPU if given.backend == "cpu" else ON_A_GPU
    chosen = [benchmark for benchmark in benchmarks if re.search(given.only, benchmark.arguments)]
    if not chosen:
        raise SystemExit(f"no benchmark matches {given.only}")
    verdicts = [compare(benchmark, given.old, given.new, given.backend, given.rounds) for benchmark in chosen]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
