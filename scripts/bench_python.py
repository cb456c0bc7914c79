"""Times the Python module beside mpi4py, mpi4py-fft, CuPy and Rankweave's own C API.

    mpirun -n 2 python scripts/bench_python.py target/release/librankweave.so cpu
    mpirun -n 4 python scripts/bench_python.py target/release/librankweave.so gpu
    mpirun -n 1 python scripts/bench_python.py target/release/librankweave.so matmul

The methods of a case take turns. Each turn is a batch of calls that fills 5 ms, on new data, and counts with its slowest rank.
The last result of each batch in Python is verified. It prints the medians as JSON lines, as `rankweave bench` does.
"""

import argparse
import contextlib
import ctypes
import importlib
import importlib.util
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rankweave
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
SCRIPTS = Path(__file__).resolve().parent
KIB, MIB = 1 << 10, 1 << 20
# The least ratios of the baseline's time to Rankweave's, and the most seconds that Python may add to a prepared run.
MEAN_OVER_MPI4PY, EACH_OVER_MPI4PY, OVER_C, OVER_CUPY, OVER_MPI4PY_FFT = 1.3, 0.9, 0.9, 1.4, 1.2
MOST_ADDED = 2e-6


@dataclass
class Method:
    batch: Callable[[int], Any]
    """Makes so many calls, and returns the last result."""
    is_right: Callable[[Any], bool] = lambda _: True


def repeated(call: Callable[[], Any]) -> Callable[[int], Any]:
    def batch(times: int) -> Any:
        for _ in range(times - 1):
            call()
        return call()

    return batch


def medians(methods: dict[str, Method], renew: Callable[[], None], rounds: int = 21) -> dict[str, float]:
    def seconds(method: Method, times: int) -> float:
        renew()
        WORLD.Barrier()
        start = time.perf_counter()
        result = method.batch(times)
        elapsed = time.perf_counter() - start
        WORLD.Barrier()
        if not method.is_right(result):
            raise SystemExit("a result is wrong")
        return float(WORLD.allreduce(elapsed, MPI.MAX)) / times

    times = {
        name: 1 + int(5e-3 / min(seconds(method, 1) for _ in range(3))) for name, method in methods.items()
    }
    turns = [{name: seconds(method, times[name]) for name, method in methods.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in methods}


def say(**line: Any) -> None:
    if WORLD.rank == 0:
        print(json.dumps(line), flush=True)


def report(case: str, seconds: float, baselines: dict[str, float], target: float | None) -> float:
    ratio = min(baselines.values()) / seconds
    say(
        case=case,
        seconds=seconds,
        baselines=baselines,
        ratio=round(ratio, 2),
        target=target,
        missed=ratio < (target or 0),
    )
    return ratio


def build_c(library: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-shared", "-fPIC", f"-I{SCRIPTS.parent / 'include'}", f"-Wl,-rpath,{library.parent}"]
        subprocess.run(
            ["mpicc", *flags, SCRIPTS / "bench_python.c", library, "-o", f"{folder}/loops.so"], check=True
        )
        loops = ctypes.CDLL(f"{folder}/loops.so")
    loops.set_up.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    return loops


@contextlib.contextmanager
def in_c(
    loops: ctypes.CDLL, comm: rankweave.Comm, doubles: int, send: int = 0, recv: int = 0
) -> Iterator[None]:
    loops.set_up(f"backend={comm.backend}".encode(), send, recv, doubles)
    yield
    loops.tear_down()


class Exchange:
    """So many doubles for each pair of ranks, in an array of the library `xp`."""

    def __init__(self, xp: Any, doubles: int) -> None:
        self.xp, self.counts, self.version = xp, [doubles] * WORLD.size, 0
        device = {"device": "cuda"} if xp.__name__ == "torch" else {}
        self.send = xp.arange(WORLD.size * doubles, dtype=xp.float64, **device) * WORLD.size + WORLD.rank
        own = (
            xp.arange(WORLD.rank * doubles, (WORLD.rank + 1) * doubles, dtype=xp.float64, **device)
            * WORLD.size
        )
        self.expected = xp.concatenate([own + peer for peer in range(WORLD.size)])

    def renew(self) -> None:
        self.version += 1
        self.send += 1
        # It waits for a GPU.
        float(self.send[0])

    def is_right(self, received: Any) -> bool:
        return bool((received == self.expected + self.version).all())


def prepared_case(comm: rankweave.Comm, loops: ctypes.CDLL, xp: Any, address: Callable[[Any], int]) -> None:
    exchange = Exchange(xp, 8)
    out, group = xp.zeros_like(exchange.send), comm.group()
    group.all_to_allv(exchange.send, exchange.counts, out, exchange.counts)
    with group.prepare() as prepared, in_c(loops, comm, 8, address(exchange.send), address(out)):
        batches: dict[str, Callable[[int], Any]] = {"Python": repeated(prepared.run), "C": loops.run_prepared}
        seconds = medians(
            {name: Method(batch, lambda _: exchange.is_right(out)) for name, batch in batches.items()},
            exchange.renew,
        )
    target = round(seconds["C"] / (seconds["C"] + MOST_ADDED), 2)
    report(f"a prepared all_to_allv of 64 B a pair, {xp.__name__}", seconds.pop("Python"), seconds, target)


def mpi4py_case(comm: rankweave.Comm, size: int) -> float:
    exchange = Exchange(np, size // 8)
    counts = np.array(exchange.counts)

    def by_mpi4py() -> Any:
        coming = np.empty_like(counts)
        WORLD.Alltoall(counts, coming)
        listed = coming.tolist()
        received = np.empty(sum(listed))
        WORLD.Alltoallv([exchange.send, exchange.counts], [received, listed])
        return received

    calls = {"ours": lambda: comm.all_to_allv(exchange.send, exchange.counts)[0], "mpi4py": by_mpi4py}
    methods = {name: Method(repeated(call), exchange.is_right) for name, call in calls.items()}
    seconds = medians(methods, exchange.renew, 21 if size < 16 * MIB else 7)
    return report(f"all_to_allv of {size} B a pair, numpy", seconds.pop("ours"), seconds, EACH_OVER_MPI4PY)


def transpose_case(comm: rankweave.Comm) -> None:
    if importlib.util.find_spec("mpi4py_fft") is None:
        return say(case="transpose", skipped="mpi4py-fft is not installed")
    fft, shape = importlib.import_module("mpi4py_fft"), (256, 256, 256)
    theirs = fft.DistArray(shape, subcomm=(0, 1, 1), dtype="c16", alignment=1)
    ours = comm.array(np.asarray(theirs))
    ours.local[...] = np.random.default_rng(WORLD.rank).random(ours.local.shape)
    their_target, our_target = theirs.redistribute(0), ours.redistribute(1)
    expected, version = np.array(their_target), [0]
    transfer = theirs.get_pencil_and_transfer(0)[1]
    group = comm.group()
    group.redistribute(ours, our_target)

    def renew() -> None:
        ours.local.imag = version[0] = version[0] + 1

    def is_right(piece: Any) -> bool:
        return bool((piece.real == expected.real).all() and (piece.imag == version[0]).all())

    def method(call: Callable[[], Any], target: Any = None) -> Method:
        return Method(repeated(call), lambda result: is_right(result if target is None else target))

    with group.prepare() as prepared:
        methods = {
            "new": method(lambda: ours.redistribute(1).local),
            "redistribute": method(lambda: np.asarray(theirs.redistribute(0))),
            "prepared": method(prepared.run, our_target.local),
            "forward": method(lambda: transfer.forward(theirs, their_target), np.asarray(their_target)),
        }
        seconds = medians(methods, renew, 7)
    report(
        "a transpose of 256^3 c128 into a new array",
        seconds["new"],
        {"mpi4py-fft": seconds["redistribute"]},
        OVER_MPI4PY_FFT,
    )
    report("the same, prepared", seconds["prepared"], {"mpi4py-fft": seconds["forward"]}, OVER_MPI4PY_FFT)
    return None


def on_cpu(loops: ctypes.CDLL) -> None:
    with rankweave.Comm(backend="cpu") as comm:
        prepared_case(comm, loops, np, lambda array: array.ctypes.data)
        mean = statistics.geometric_mean(mpi4py_case(comm, 64 << shift) for shift in range(0, 21, 2))
        say(
            case="all_to_allv, numpy: the geometric mean",
            ratio=round(mean, 2),
            target=MEAN_OVER_MPI4PY,
            missed=mean < MEAN_OVER_MPI4PY,
        )
        transpose_case(comm)


def gpu_exchange_case(comm: rankweave.Comm, loops: ctypes.CDLL, xp: Any, size: int) -> None:
    exchange = Exchange(xp, size // 8 // WORLD.size)
    ours = Method(repeated(lambda: comm.all_to_allv(exchange.send, exchange.counts)[0]), exchange.is_right)
    with in_c(loops, comm, exchange.counts[0]):
        seconds = medians({"ours": ours, "C on library memory": Method(loops.run_one_off)}, exchange.renew)
    report(f"all_to_allv of {size // MIB} MiB a rank, {xp.__name__}", seconds.pop("ours"), seconds, OVER_C)


def experts_case(comm: rankweave.Comm, torch: Any, count: int) -> None:
    """The experts change nothing and a token's weights add up to 1, so each token comes back as it was."""
    tokens = torch.empty(count, 7168, device="cuda", dtype=torch.bfloat16)
    ids, weights = (
        torch.empty(count, 8, device="cuda", dtype=torch.int64),
        torch.full((count, 8), 1 / 8, device="cuda"),
    )
    rows, counts, sums = (
        tokens.new_empty(16 * count, 7168),
        ids.new_empty(256 // WORLD.size),
        torch.empty_like(tokens),
    )
    group = comm.group()
    group.dispatch(tokens, ids, rows, counts, experts=256)
    group.combine(rows, ids, weights, sums, experts=256)

    def renew() -> None:
        tokens.normal_()
        ids[...] = torch.rand(count, 256, device="cuda").topk(8).indices
        torch.cuda.synchronize()

    def one_off() -> Any:
        routed = comm.dispatch(tokens, ids, experts=256)
        return comm.combine(routed.rows, routed, weights)

    with group.prepare() as prepared:
        methods = {
            "prepared": Method(repeated(prepared.run), lambda _: torch.equal(sums, tokens)),
            "one-off": Method(repeated(one_off), lambda result: torch.equal(result, tokens)),
        }
        for name, seconds in medians(methods, renew, 11).items():
            say(case=f"dispatch and combine of {count} tokens, torch, {name}", seconds=seconds, baselines={})


def on_gpu(loops: ctypes.CDLL) -> None:
    cupy, torch = importlib.import_module("cupy"), importlib.import_module("torch")
    with rankweave.Comm(backend="cuda") as comm:
        prepared_case(comm, loops, cupy, lambda array: array.data.ptr)
        prepared_case(comm, loops, torch, lambda tensor: tensor.data_ptr())
        for size in (16 * MIB, 64 * MIB, 256 * MIB):
            for xp in (cupy, torch):
                gpu_exchange_case(comm, loops, xp, size)
        for count in (128, 4096):
            experts_case(comm, torch, count)


def matmul_case() -> None:
    cupy, side = importlib.import_module("cupy"), 16384
    x, y = cupy.empty((side, side)), cupy.random.random((side, side))

    def renew() -> None:
        x[...] = cupy.random.random((side, side))
        cupy.cuda.Device().synchronize()

    def by_cupy() -> Any:
        product = cupy.matmul(x, y)
        cupy.cuda.Device().synchronize()
        return product

    def is_right(product: Any) -> bool:
        return bool(cupy.allclose(product[::999], x[::999] @ y, rtol=1e-12, atol=0))

    with rankweave.Comm(backend="cuda") as comm:
        a, b = comm.array(x), comm.array(y)
        calls = {"ours": lambda: (a @ b).local, "cupy.matmul": by_cupy}
        seconds = medians({name: Method(repeated(call), is_right) for name, call in calls.items()}, renew, 7)
    report(f"a @ b, f64 {side}^3, cupy", seconds.pop("ours"), seconds, OVER_CUPY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", type=Path)
    parser.add_argument("cases", choices=["cpu", "gpu", "matmul"])
    given = parser.parse_args()
    if given.cases == "matmul":
        matmul_case()
    else:
        (on_cpu if given.cases == "cpu" else on_gpu)(build_c(given.library.resolve()))


if __name__ == "__main__":
    main()
