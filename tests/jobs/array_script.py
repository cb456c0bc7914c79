"""Writes scripts for tests/embed/array_files.c, and runs them."""

import subprocess

import h5py
import numpy as np
from harness import BACKENDS, MPIRUN, ROOT
from test_embedding import Installed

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


class ScriptTest(Installed):
    program = None

    def setUp(self):
        super().setUp()
        if type(self).program is None:
            self.compile("mpicc", "-O1", ROOT / "tests/embed/array_files.c")
            type(self).program = (self.folder / "program").rename(self.prefix / "array_files")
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
        # mpirun would wait for a second after a rank has been killed.
        launcher = ["env", "OMPI_MCA_odls_base_sigkill_timeout=0", "DEADLINE=200", MPIRUN, "-n", str(self.ranks)]
        return subprocess.run([*launcher, *command], cwd=self.folder, capture_output=True, text=True, check=False)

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
