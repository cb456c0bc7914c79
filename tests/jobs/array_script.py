"""Writes scripts for tests/embed/array_files.c, and runs them."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import h5py
import numpy as np
from harness import BACKENDS, COMMAND, MPIRUN, ROOT, JobTest

# Beside the command, or where scripts/pack-gpu-suite puts it.
LIBRARIES = Path(COMMAND).parent if Path(COMMAND).with_name("librankweave.so").exists() else ROOT / "lib"
CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
TYPES = ["f4", "f8", "c8", "c16", "i4", "i8", "u1", "i1", "i2", "u2", "u4", "u8", "f2"]
CODES = {np.dtype(name): code for code, name in enumerate(TYPES, 1)}


def counted(numbers):
    return [len(numbers), *numbers]


def datasets(path):
    """Every dataset of a file, by name."""
    found = {}
    with h5py.File(path, "r") as file:
        file.visititems(
            lambda name, item: found.update({name: item[()]} if isinstance(item, h5py.Dataset) else {})
        )
    return found


def build(program, compiler, *arguments):
    linked = [f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", "-lrankweave"]
    command = [
        compiler,
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-I{ROOT}/include",
        *arguments,
        *linked,
        "-o",
        program,
    ]
    subprocess.run(command, cwd=program.parent, check=True)
    return program


@unittest.skipUnless((LIBRARIES / "librankweave.so").exists(), "the libraries have not been built")
class ScriptTest(JobTest):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cuda = ["-DWITH_CUDA", f"-I{CUDA}/include", f"-L{CUDA}/lib64", f"-Wl,-rpath,{CUDA}/lib64", "-lcudart"]
        flags = cuda if BACKENDS == ["cuda"] and CUDA.exists() else []
        cls.program = build(
            Path(folder.name) / "program", "mpicc", "-O1", ROOT / "tests/embed/array_files.c", *flags
        )

    def setUp(self):
        super().setUp()
        self.out = self.folder / "out.h5"
        self.arrays = 0
        self.start(2)

    def start(self, ranks):
        """Starts a new script."""
        self.ranks, self.lines = ranks, []

    def say(self, *words):
        self.lines.append(" ".join(str(word) or "-" for word in words))

    def noise(self, shape, dtype):
        if np.dtype(dtype).kind in "iu":
            return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
        return np.asarray(self.random(shape, dtype))

    def array(self, values):
        """Has the ranks hold `values`, cut at random."""
        grid = [1] * values.ndim
        for factor in {1: [], 2: [2], 3: [3], 4: [2, 2]}[self.ranks]:
            grid[self.rng.integers(values.ndim)] *= factor
        axes = []
        for length, parts in zip(values.shape, grid, strict=True):
            cuts = sorted(self.rng.integers(0, length + 1, parts - 1))
            axes += [*counted([0, *cuts, length]), self.rng.integers(2)]
        self.arrays += 1
        values.tofile(self.folder / f"{self.arrays}.data")
        self.say("array", CODES[values.dtype], values.itemsize, values.ndim, *axes, f"{self.arrays}.data")
        return values

    def change(self, values, *command, path="out.h5", end="add", refused=None):
        """A whole addition of one array."""
        self.say("begin", path)
        self.array(values)
        self.say(*command)
        self.say(*(["refused", refused] if refused else []), end)

    def read(self, expected, name, index="", path="out.h5", refused=None):
        self.array(expected)
        self.say(*(["refused", refused] if refused else []), "read", path, name, index)

    def try_script(self, runtime=f"backend={BACKENDS[-1]}", **environment):
        (self.folder / "script").write_text("\n".join(self.lines))
        settings = [f"{key}={value}" for key, value in environment.items()]
        command = ["env", *settings, self.program, f"{runtime}; timeout=1m", "script"]
        return self.launch(self.ranks, *command)

    def launch(self, ranks, *command):
        # mpirun would wait for a second after a rank has been killed.
        environment = {**os.environ, "OMPI_MCA_odls_base_sigkill_timeout": "0", "DEADLINE": "200"}
        arguments = [MPIRUN, "-n", str(ranks), *command]
        return subprocess.run(
            arguments, cwd=self.folder, env=environment, capture_output=True, text=True, check=False
        )

    def run_script(self, *runtime, **environment):
        done = self.try_script(*runtime, **environment)
        self.assertEqual(done.stdout, "passed\n" * self.ranks, done.stderr)
        self.assertEqual([path.name for path in self.folder.glob(".*")], [])

    def assert_holds(self, expected, path=None):
        found = datasets(path or self.out)
        self.assertEqual(set(found), set(expected))
        for name, values in expected.items():
            with self.subTest(name):
                self.assert_same(np.asarray(found[name]), np.asarray(values))
