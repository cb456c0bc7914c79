"""Whole programs: how they start, fail and end. Unlike the other tests, these run in one process, and start their own ranks."""

import ctypes.util
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
import unittest
from pathlib import Path

import rankweave

ROOT = Path(__file__).resolve().parents[2]
MPIRUN = os.environ.get("RANKWEAVE_MPIRUN", ROOT / "scripts/local-mpirun")
HAS_GPU = bool({"cuda", "hip"} & set(os.environ.get("RANKWEAVE_TEST_BACKENDS", "").split(",")))
START = """
import os, signal, sys, threading, time
import numpy as np

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


class Programs(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def launch(self, command, ranks, fails=False, environment=()):
        launcher = [MPIRUN, "-n", str(ranks)] if ranks else []
        settings = {"DEADLINE": "100", "OMPI_MCA_pml": "ob1", "OMPI_MCA_odls_base_sigkill_timeout": "0"}
        began = time.monotonic()
        done = subprocess.run(
            [*launcher, *command],
            cwd=self.folder,
            env={**settings, **os.environ, **dict(environment)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
            check=False,
        )
        # The default timeout is ten minutes, so no program here may have waited for that.
        self.assertLess(time.monotonic() - began, 90, done)
        self.assertEqual(done.returncode != 0, fails, done)
        return done

    def run_program(self, text, ranks=2, **more):
        (self.folder / "program.py").write_text(START + textwrap.dedent(text))
        return self.launch([sys.executable, "program.py"], ranks, **more)

    def assert_says(self, done, *lines):
        self.assertEqual(sorted(done.stdout.splitlines()), sorted(lines), done)


class Starting(Programs):
    def test_alone_and_without_close_or_other_libraries(self):
        program = """
            import rankweave
            comm = rankweave.Comm(backend="cpu")
            group = comm.group()
            group.all_reduce(np.ones(2))
            prepared = group.prepare()
            prepared.start()
            group = comm.group()
            group.recv(np.ones(2), 0)
            request = group.start()
            say(comm.split(0).all_reduce(1), {"torch", "jax", "cupy", "mpi4py"} & set(sys.modules))
        """
        for ranks, expected in ((None, ["1 set()"]), (2, ["2 set()"] * 2)):
            done = self.run_program(program, ranks)
            self.assert_says(done, *expected)
            self.assertEqual(done.stderr, "")

    def test_with_mpi4py_in_any_order(self):
        orders = [
            "from mpi4py import MPI; import rankweave",
            "import rankweave; from mpi4py import MPI",
            "import rankweave; rankweave.Comm(backend='cpu').close(); from mpi4py import MPI",
        ]
        for order in orders:
            done = self.run_program(f"""
                import atexit
                atexit.register(lambda: say("at exit", MPI.COMM_WORLD.allreduce(1)))
                {order}
                reversed_world = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
                comm = rankweave.Comm(reversed_world, backend="cpu")
                say(comm.all_gather(MPI.COMM_WORLD.rank).tolist(), MPI.Query_thread() == MPI.THREAD_MULTIPLE)
                try:
                    rankweave.Comm(MPI.COMM_NULL)
                except rankweave.InvalidError:
                    say("refused")
            """)
            self.assert_says(done, *["[1, 0] True", "refused", "at exit 2"] * 2)

    def test_mpi4py_may_finalise_first(self):
        done = self.run_program("""
            from mpi4py import MPI
            import rankweave
            comm = rankweave.Comm(backend="cpu")
            comm.barrier()
            MPI.Finalize()
            try:
                comm.barrier()
            except rankweave.Error as error:
                say("finalised" in str(error))
        """)
        self.assert_says(done, "True", "True")

    @unittest.skipUnless(ctypes.util.find_library("mpich"), "MPICH is not installed")
    def test_another_mpi_than_mpi4pys_is_an_error(self):
        # mpi4py's wheel has a module for MPICH, which looks for that library by its name in the ABI.
        library = subprocess.run(
            ["cc", f"-print-file-name={ctypes.util.find_library('mpich')}"],
            capture_output=True,
            text=True,
            check=True,
        )
        (self.folder / "libmpi.so.12").symlink_to(library.stdout.strip())
        environment = {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": str(self.folder)}
        for order in ("from mpi4py import MPI; import rankweave", "import rankweave; from mpi4py import MPI"):
            done = self.run_program(
                f"{order}\nrankweave.Comm(MPI.COMM_WORLD)", None, fails=True, environment=environment
            )
            self.assertRegex(done.stderr, "UnavailableError: rankweave was built for Open MPI.*mpi4py.*MPICH")

    def test_a_forked_child_leaves_the_communicator_alone(self):
        done = self.run_program("""
            import rankweave
            comm = rankweave.Comm(backend="cpu")
            if os.fork() == 0:
                sys.exit()
            say(os.wait()[1], comm.all_reduce(1))
        """)
        self.assert_says(done, "0 2", "0 2")

    def test_the_command(self):
        command = Path(rankweave.__file__).parents[1] / "bin/rankweave"
        self.launch([sys.executable, "-m", "rankweave", "init"], None)
        self.assertEqual(
            self.launch([sys.executable, command, "run", "job.toml"], 2).stdout.splitlines()[-1], "SUCCESS"
        )
        self.assertEqual(
            self.launch([sys.executable, command, "run", "none.toml"], None, fails=True).returncode, 2
        )


class Failing(Programs):
    def test_an_exception_is_an_error_wherever_the_others_wait(self):
        for waiting in ("comm.all_reduce(np.ones(3))", "comm.recv(np.ones(3), 1)"):
            done = self.run_program(f"""
                import rankweave
                try:
                    with rankweave.Comm(backend="cpu") as comm:
                        if comm.rank == 1:
                            raise KeyError("lost")
                        {waiting}
                except KeyError:
                    say("raised")
                except rankweave.Error as error:
                    say(error)
                say(rankweave.Comm(backend="cpu").all_reduce(1))
            """)
            self.assert_says(done, "raised", "rank 1: KeyError: 'lost'", "2", "2")

    def test_an_uncaught_exception_ends_the_job(self):
        for waiting in ("comm.barrier()", "MPI.COMM_WORLD.Barrier()"):
            program = f"""
                from mpi4py import MPI
                import rankweave
                comm = rankweave.Comm(backend="cpu")
                1 / (comm.rank - 1)
                {waiting}
            """
            errors = self.run_program(program, fails=True).stderr
            self.assertIn("ZeroDivisionError", errors)
            self.assertEqual(
                "rankweave.CancelledError: rank 1: ZeroDivisionError" in errors, "comm" in waiting, errors
            )

    def test_a_rank_that_leaves_early_is_named(self):
        done = self.run_program("""
            import rankweave
            comm = rankweave.Comm(backend="cpu")
            if comm.rank == 1:
                sys.exit()
            try:
                comm.barrier()
            except rankweave.Error as error:
                say("rank 1" in str(error) and "dropped" in str(error))
        """)
        self.assert_says(done, "True")

    def test_other_threads_run_during_a_wait_and_ctrl_c_ends_it(self):
        for waiting in ("comm.all_reduce(np.ones(3))", "comm.recv(np.ones(3), 1)", "prepared.run()"):
            done = self.run_program(f"""
                from mpi4py import MPI
                import rankweave
                signal.signal(signal.SIGINT, signal.default_int_handler)
                signal.signal(signal.SIGUSR1, lambda *_: say("harmless"))
                comm = rankweave.Comm(backend="cpu")
                group = comm.group()
                group.all_reduce(np.ones(3))
                prepared = group.prepare()
                if comm.rank == 0:
                    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
                    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
                    try:
                        {waiting}
                    except KeyboardInterrupt:
                        say("interrupted")
                MPI.COMM_WORLD.Barrier()
                try:
                    comm.recv(np.ones(3), 1 - comm.rank)
                except rankweave.Error as error:
                    say("interrupted by KeyboardInterrupt" in str(error))
            """)
            self.assert_says(done, "harmless", "interrupted", "True", "True")

    def test_a_timeout(self):
        done = self.run_program("""
            from mpi4py import MPI
            import rankweave
            comm = rankweave.Comm(backend="cpu", timeout="300ms")
            try:
                comm.rank or comm.recv(np.ones(3), 1)
            except TimeoutError as error:
                say(isinstance(error, rankweave.Error), "rank 1" in str(error))
            MPI.COMM_WORLD.Barrier()
        """)
        self.assert_says(done, "True True")

    def test_the_end_does_not_wait_for_a_daemon_thread(self):
        done = self.run_program("""
            import rankweave
            comm = rankweave.Comm(backend="cpu")
            threading.Thread(target=comm.recv, args=(np.ones(1), 0), daemon=True).start()
            time.sleep(0.2)
            say("done")
        """)
        self.assert_says(done, "done", "done")


class Manual(Programs):
    def examples(self, needs):
        """Those that import just these of the optional libraries, as one program. Each may use the names of those before it."""
        pages = [ROOT / "README.md", ROOT / "docs/python.md"]
        blocks = [
            text for page in pages for text in re.findall("```python\n(.*?)```", page.read_text(), re.DOTALL)
        ]
        chosen = [
            text
            for text in blocks
            if set(re.findall(r"^import (torch|cupy|jax)", text, re.MULTILINE)) == needs
        ]
        self.assertTrue(chosen)
        return "\n".join(chosen)

    def test_the_examples(self):
        self.run_program(self.examples(set()), 4)

    @unittest.skipUnless(importlib.util.find_spec("torch"), "torch is not installed")
    def test_those_with_torch(self):
        self.run_program(self.examples({"torch"}), 2)

    @unittest.skipUnless(HAS_GPU and importlib.util.find_spec("cupy"), "it needs a GPU and CuPy")
    def test_those_with_cupy(self):
        self.run_program(self.examples({"cupy"}), 2)

    def test_all_that_is_public_has_a_docstring(self):
        for name in set(rankweave.__all__) - {"__version__"}:
            thing = getattr(rankweave, name)
            members = [
                member for key, member in vars(thing).items() if not key.startswith("_") and key != "agreed"
            ]
            for member in [thing, *(members if name != "Routed" else [])]:
                self.assertTrue(member.__doc__, f"{name}: {member}")


if __name__ == "__main__":
    unittest.main(verbosity=2)
