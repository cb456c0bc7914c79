"""Runs the command under mpirun, in a temporary folder.

RANKWEAVE names the command, which must be built with the `testing` feature. RANKWEAVE_TEST_BACKENDS,
RANKWEAVE_TEST_TRANSPORTS and RANKWEAVE_TEST_WRAPPER are as for the library's tests.
"""

import itertools
import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

import h5py
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
COMMAND = os.path.abspath(os.environ.get("RANKWEAVE", ROOT / "target/debug/rankweave"))
MPIRUN = os.environ.get("RANKWEAVE_MPIRUN", ROOT / "scripts/local-mpirun")
BACKENDS = os.environ.get("RANKWEAVE_TEST_BACKENDS", "cpu,strict").split(",")
TRANSPORTS = os.environ.get("RANKWEAVE_TEST_TRANSPORTS", "ipc,mpi,mixed").split(",")
WRAPPER = os.environ.get("RANKWEAVE_TEST_WRAPPER", "").split()
CORPUS = Path(os.environ.get("RANKWEAVE_CORPUS", "")).resolve() / "hdf5"
# Open MPI 5 ends its own warnings with a NUL, and compute-sanitizer remarks on any status but 0.
NOISE = re.compile("\0|========= Target application returned an error\n")

needs_corpus = unittest.skipUnless(os.environ.get("RANKWEAVE_CORPUS"), "RANKWEAVE_CORPUS is not set")


def runtimes():
    """The keys of [runtime] for each back end with each transport."""
    for backend, transport in itertools.product(BACKENDS, TRANSPORTS):
        mixed = {"mixed": "pretend_nodes=2", "mixed-nccl": "pretend_nodes=2; between_nodes=nccl"}
        route = mixed.get(transport, f"transport={transport}")
        yield f"backend={backend}; {route}"


def setups():
    """The same as arguments of the command."""
    for runtime in runtimes():
        yield [word for key in runtime.split("; ") for word in ("--set", f"runtime.{key}")]


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)


def source(dataset, file="in.h5", **more):
    return {"file": file, "dataset": dataset, **more}


def gemm(a, b, result="/C", **more):
    return {"op": "gemm", "a": a, "b": b, "result": result, **more}


def add(a, b=None, result="/sum", **more):
    return {"op": "add", "a": a, **({"b": b} if b else {}), "result": result, **more}


def alltoallv(send, result="/moved", **more):
    return {"op": "alltoallv", "send": send, "result": result, **more}


class JobTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name).resolve()
        self.rng = np.random.default_rng(1)

    def store(self, **arrays):
        with h5py.File(self.folder / "in.h5", "a") as file:
            for name, array in arrays.items():
                file[name] = array

    def write_job(self, *steps):
        """Writes job.toml, with the back end to test. Its first step starts on line 5."""
        lines = ["[runtime]", f'backend = "{BACKENDS[-1]}"', "[output]", 'file = "out.h5"']
        for step in steps:
            lines += ["[[step]]", *(f"{key} = {toml(value)}" for key, value in step.items())]
        (self.folder / "job.toml").write_text("\n".join(lines) + "\n", encoding="utf-8")

    def command(self, *arguments, ranks=None, status=0, environment=(), keeps_draft=False):
        """Runs the command, alone unless `ranks` is given, and checks its exit status."""
        launcher = [MPIRUN, "-n", str(ranks)] if ranks else []
        defaults = {"DEADLINE": "200", "OMPI_MCA_pml": "ob1"}
        if status == 2 and not WRAPPER:
            # After any failure mpirun sleeps for a second or two, so that the ranks can end. Ranks that refuse
            # their input end together, and only a wrapper may still have something to say.
            defaults["OMPI_MCA_odls_base_sigkill_timeout"] = "0"
        done = subprocess.run(
            [*launcher, *WRAPPER, COMMAND, *arguments],
            cwd=self.folder,
            env={**defaults, **os.environ, **dict(environment)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=3600,
            check=False,
        )
        done.stdout, done.stderr = (NOISE.sub("", text) for text in (done.stdout, done.stderr))
        # compute-sanitizer's findings change the status only of a command that succeeds.
        self.assertNotIn("=========", done.stdout + done.stderr)
        # How a launcher tells of a signal is its own affair.
        self.assertTrue(
            done.returncode not in (0, 124) if status is None else done.returncode == status, done
        )
        self.assertNotIn("panicked", done.stderr)
        if status in (0, 2) and not keeps_draft:
            self.assertEqual(list(self.folder.rglob("*.part")), [])
        return done

    def preload(self, name):
        """Builds a C file, and returns the environment that puts it before the libraries."""
        shim = self.folder / "shim.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, ROOT / "tests/jobs" / name, "-ldl"], check=True)
        return {"LD_PRELOAD": str(shim)}

    def run_job(self, *arguments, ranks, job="job.toml", **more):
        """Returns every dataset of the output."""
        done = self.command("run", job, "--output", "out.h5", *arguments, ranks=ranks, **more)
        self.assertEqual(done.stdout.splitlines()[-1], "SUCCESS")
        found = {}
        with h5py.File(self.folder / "out.h5") as file:
            file.visititems(
                lambda name, item: found.update({name: item[()]} if isinstance(item, h5py.Dataset) else {})
            )
        return found

    def assert_refused(self, words, *arguments, ranks=2, status=2, **more):
        """The job ends with one message that has all these words, and changes no file."""
        before = {path: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}
        done = self.command("run", "job.toml", *arguments, ranks=ranks, status=status, **more)
        messages = [line for line in done.stderr.splitlines() if line.startswith("rankweave:")]
        self.assertEqual(len(messages), 1, done.stderr)
        for word in words:
            self.assertIn(word, messages[0])
        self.assertNotIn("SUCCESS", done.stdout)
        self.assertEqual(
            {path: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}, before
        )
        return done

    def assert_same(self, found, expected):
        """Equal in type, shape and every value. NaN fails."""
        self.assertEqual((found.dtype, found.shape), (expected.dtype, expected.shape))
        self.assertTrue((found == expected).all(), f"\n{found}\n{expected}")

    def assert_close(self, found, expected, dtype):
        """Equal but for rounding in `dtype`. NaN fails."""
        self.assertEqual((found.dtype, found.shape), (np.dtype(dtype), expected.shape))
        limit = 50 * np.finfo(dtype).eps * np.abs(expected).max(initial=0)
        self.assertLessEqual(np.abs(found - expected).max(initial=0), limit)

    def random(self, shape, dtype):
        real, imaginary = self.rng.standard_normal((2, *shape))
        return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)
