"""What a file held before an addition is whole, wherever that is interrupted."""

import fcntl
import shutil
import time

import h5py
import numpy as np
from array_script import ScriptTest, datasets
from harness import ROOT


class InterruptedAdditions(ScriptTest):
    def make_old(self):
        """A file, and a script that adds to it. Returns what it holds before and after."""
        old = {"fixed": self.noise((50, 40), "f4"), "series": self.noise((3, 900), "i2") // 4096}
        with h5py.File(self.out, "w") as file:
            file["fixed"] = old["fixed"]
            file.create_dataset(
                "series", data=old["series"], chunks=(4, 300), maxshape=(None, 900), compression=4
            )
        self.say("begin out.h5")
        series = np.concatenate([old["series"], self.array(self.noise((2, 900), "i2") // 4096)])
        self.say("append series 0")
        new = {**old, "series": series, "group/new": self.array(self.noise((30, 40), "f8"))}
        self.say("with_array group/new text_attribute fixed unit K add")
        return old, new

    def assert_between(self, path, old, new):
        """Each dataset is as it was, or as it is to be."""
        found = datasets(path)
        self.assertLessEqual(set(old), set(found))
        for name, values in found.items():
            is_old = name in old and values.shape == old[name].shape
            self.assert_same(values, (old if is_old else new)[name])

    def wait_until_unlocked(self):
        """mpirun may return before the ranks that it has killed are gone, and one of them has locked the file."""
        deadline = time.monotonic() + 30
        with self.out.open("rb") as file:
            while True:
                try:
                    return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    self.assertLess(time.monotonic(), deadline, "a rank has outlived its job")
                    time.sleep(0.01)

    def test_a_rank_is_killed_at_each_of_its_writes(self):
        (old, new), shim = self.make_old(), self.preload("interrupt_add.c")
        original, adding, endings = self.out.read_bytes(), self.lines, set()
        for rank in [0, 1]:
            for step in range(1, 200):
                self.out.write_bytes(original)
                self.lines = adding
                if self.try_script(**shim, AT_RANK=rank, KILL_AT=step).returncode == 0:
                    break
                self.wait_until_unlocked()
                self.assert_between(self.out, old, new)
                counts_as_made = (self.folder / ".out.h5.redo").exists()
                endings.add((rank, counts_as_made))
                self.lines = [] if counts_as_made else list(adding)
                self.read(new["series"], "series")
                self.run_script()
                self.assert_holds(new)
            self.assert_holds(new)
        self.assertEqual(endings, {(0, False), (0, True), (1, False)})

    def test_a_stored_journal_of_format_1_is_completed(self):
        """The files in tests/fixtures/redo-1 must never change. An addition was killed before its first patch."""
        shutil.copytree(ROOT / "tests/fixtures/redo-1", self.folder, dirs_exist_ok=True)
        self.assertEqual(list(datasets(self.out)), ["old"])
        self.say("begin out.h5 add")
        self.run_script()
        self.assert_holds({"old": np.arange(5), "new": np.int64(42)})

    def test_a_full_disk_leaves_the_file_as_it_was(self):
        (_, new), shim = self.make_old(), self.preload("interrupt_add.c")
        original = self.out.read_bytes()
        self.lines.insert(0, "refused space")
        for rank, step in [(1, 1), (1, 2), *((0, step) for step in range(1, 200))]:
            done = self.try_script(**shim, AT_RANK=rank, FULL_AT=step)
            self.assertEqual(done.stdout, "passed\n" * 2, done.stderr)
            if list(self.folder.glob(".*")):
                break
            self.assertEqual(self.out.read_bytes(), original)
        self.assertEqual([path.name for path in self.folder.glob(".*")], [".out.h5.redo"])
        self.lines = ["begin out.h5 add"]
        self.run_script()
        self.assert_holds(new)

    def test_replacing_attributes_keeps_the_others(self):
        lengths = {f"key{number}": length for number, length in enumerate([3, 1, 4, 2, 6, 1, 5])}
        with h5py.File(self.out, "w") as file:
            file["d"] = np.arange(5)
            for key, length in lengths.items():
                # Each dataset keeps the header from growing where it is.
                file["d"].attrs[key], file[key] = np.arange(length), length
        for _ in range(60):
            key, length = self.rng.choice(list(lengths)), self.rng.integers(2, 7)
            lengths[key] = length
            self.say("begin out.h5 integer_attribute d", key, length, *range(length), "add")
        states = self.folder / "states"
        states.mkdir()
        self.run_script(**self.preload("interrupt_add.c"), STATES=states)
        # The others are made in a copy, or change nothing.
        self.assertGreater(len(list(states.iterdir())), 10)
        for path in [*states.glob("*/out.h5"), self.out]:
            with self.subTest(path), h5py.File(path, "r") as file:
                found = dict(file["d"].attrs)
                self.assertEqual(list(found), list(lengths))
                for values in [file["d"][()], *found.values()]:
                    self.assert_same(values, np.arange(len(values)))
        self.assertEqual({key: len(values) for key, values in found.items()}, lengths)

    def test_the_file_is_sound_between_any_two_patches(self):
        """It adds so much that heaps move, and that nodes of both kinds of B-tree split."""
        self.start(1)
        with h5py.File(self.out, "w") as file:
            file["first"] = first = self.noise((5,), "f8")
        history = [{"first": first, "series": np.zeros((0, 40), "u1")}]
        self.change(history[0]["series"], "append series 0 chunks 2 2 4 gzip 1")
        self.run_script()
        self.start(1)
        for step in range(40):
            self.say("begin out.h5")
            row = self.array(self.noise((1, 40), "u1"))
            self.say("append series 0")
            history.append({**history[-1], "series": np.concatenate([history[-1]["series"], row])})
            for _ in range(1 if step < 25 else 12):
                name = (
                    "n" * self.rng.integers(1, 9)
                    + str(self.rng.integers(1 << 16))
                    + ("/a/b" if step % 5 == 2 else "")
                )
                history[-1][name] = np.int64(step)
                self.say("with_integer", name, step)
            self.say("text_attribute series", f"key{step % 7}", "x" * step, "add")
        states = self.folder / "states"
        states.mkdir()
        self.run_script(**self.preload("interrupt_add.c"), STATES=states)

        count, step, journal = len(list(states.iterdir())), -1, None
        for state in (states / str(number) for number in range(1, count + 1)):
            step += (state / ".out.h5.redo").read_bytes() != journal
            journal = (state / ".out.h5.redo").read_bytes()
            with self.subTest(state.name), h5py.File(state / "out.h5", "r") as file:
                self.assertLessEqual({name.split("/")[0] for name in history[step]}, set(file))
                rows = len(file["series"])
                self.assertIn(rows, [step, step + 1])
                self.assert_same(file["series"][()], history[rows]["series"])
                for name in list(history[step])[int(state.name) % 4 :: 4]:
                    self.assertTrue(name == "series" or np.array_equal(file[name][()], history[step][name]))
        self.assertEqual(step, 39)

        # The next addition completes the last, unless another program has changed the file since.
        for number, is_changed in [(count - 3, False), (count, True)]:
            shutil.copytree(states / str(number), self.folder, dirs_exist_ok=True)
            if is_changed:
                with h5py.File(self.out, "a") as file:
                    file["theirs"] = history[-1]["theirs"] = first
            self.lines = ["begin out.h5 add"]
            self.run_script()
            self.assert_holds(history[-1])
