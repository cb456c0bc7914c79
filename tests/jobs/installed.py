"""For tests that install the libraries in a temporary folder, and compile and launch programs."""

import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness import COMMAND, MPIRUN, ROOT, JobTest

EXAMPLES, HERE = ROOT / "apps/examples", ROOT / "tests/embed"
STRICTLY = ["-Wall", "-Wextra", "-Werror"]


def call(*arguments, cwd=None, status=0, **environment):
    done = subprocess.run(
        list(map(str, arguments)),
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != status:
        raise AssertionError(f"status {done.returncode} from {arguments}\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return unittest.skipIf(missing, f"{missing} is not installed")


@unittest.skipUnless(Path(COMMAND).with_name("librankweave.so").exists(), "the libraries have not been built")
class Installed(JobTest):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.prefix = Path(folder.name)
        call(ROOT / "scripts/install", Path(COMMAND).parent, cls.prefix)

    def flags(self, *what):
        return call(
            "pkg-config", *what, "rankweave", PKG_CONFIG_PATH=str(self.prefix / "lib/pkgconfig")
        ).split()

    def compile(self, compiler, *arguments):
        call(
            compiler,
            *STRICTLY,
            *arguments,
            *self.flags("--cflags", "--libs"),
            "-o",
            "program",
            cwd=self.folder,
        )

    def launch(self, ranks, *arguments, **more):
        return call(MPIRUN, "-n", ranks, *arguments, cwd=self.folder, DEADLINE="200", **more)
