"""The benchmark in C builds, runs at tiny sizes on the CPU, and notices a wrong result."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness import COMMAND, MPIRUN, ROOT

LIBRARY = Path(COMMAND).with_name("librankweave.so")
# Takes the place of MPI's function, and leaves the data as it was.
IDLE_ALLTOALLV = "int MPI_Alltoallv(void) { return 0; }"


@unittest.skipUnless(LIBRARY.exists(), "the libraries have not been built")
class Benchmark(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name)
        settings = [f"LIB={LIBRARY.parent}", f"OUT={cls.folder}", "CUDA_HOME=none"]
        flags = "CFLAGS=-O1 -Wall -Wextra -pedantic -Werror"
        subprocess.run(["make", "--silent", "-C", ROOT / "apps/bench", *settings, flags], check=True)

    def launch(self, ranks, *arguments, status=0, before=()):
        done = subprocess.run(
            [MPIRUN, "-n", str(ranks), *before, self.folder / "rankweave-bench", "--tiny", *arguments],
            env={**os.environ, "DEADLINE": "200"},
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done

    def test_every_cpu_case_has_its_baselines(self):
        for ranks, options in [(2, ""), (3, "transport=mpi")]:
            lines = self.launch(ranks, "--json", "--options", options).stdout.splitlines()
            rows = {row["case"]: row for row in map(json.loads, lines)}
            for case, baselines in [
                ("cpu/all_reduce/8B, {}, one-off", {"MPI_Allreduce"}),
                ("cpu/halo/8KiB, {}, prepared", {"MPI_Startall"}),
                ("cpu/all_to_allv/64B, {}, prepared", {"MPI_Alltoallv", "MPI_Startall"}),
                ("cpu/group/1000x64B, {}, one-off", {"MPI_Isend and MPI_Irecv"}),
                (f"cpu/transpose/rotated/{18 + ranks}, {{}}, prepared", {"MPI_Alltoallw"}),
            ]:
                for memory in ["own", "library"]:
                    row = rows[case.format(memory)]
                    self.assertEqual(set(row["baselines"]), baselines)
                    fastest = min(row["baselines"].values())
                    self.assertAlmostEqual(row["ratio"] * row["seconds"] / fastest, 1, places=4)

    def test_cases_are_selected_by_name(self):
        rows = self.launch(2, "halo").stdout.splitlines()[2:]
        self.assertEqual([row.split()[0] for row in rows], ["cpu/halo/8KiB"] * 3)
        self.assertIn("no case has run", self.launch(2, "nothing", status=2).stderr)
        self.assertIn("usage", self.launch(1, "--wrong", status=2).stderr)

    def test_a_wrong_result_ends_it(self):
        idle = self.folder / "idle.so"
        compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", idle]
        subprocess.run(compiler, input=IDLE_ALLTOALLV, text=True, check=True)
        done = self.launch(2, "all_to_allv", status=1, before=["env", f"LD_PRELOAD={idle}"])
        self.assertRegex(done.stderr, r"64B, MPI_Alltoallv: \d+ results are wrong")
