"""Arrays of any dimensions to and from HDF5, against numpy and h5py."""

import shutil
import unittest
from pathlib import Path

import h5py
import numpy as np
from array_script import CODES, TYPES, ScriptTest, build, counted
from harness import COMMAND, ROOT, runtimes

FFT = ROOT / "examples/fft" if (ROOT / "examples").exists() else Path(COMMAND).with_name("examples") / "fft"
# The newest structures that every HDF5 from 1.10 on reads. h5py may bring a later one than Rankweave has.
NEWEST = ("v110", "v110")


class ArrayFiles(ScriptTest):
    def any_shape(self):
        axes = self.rng.integers(1, 5)
        return tuple(self.rng.integers(0 if self.rng.random() < 0.1 else 1, [0, 3000, 70, 20, 8][axes], axes))

    def any_slice(self, shape):
        """A numpy index that leaves at least one axis, and its text."""
        entries = []
        for axis, length in enumerate(shape):
            start, stop = sorted(self.rng.integers(0, length + 1, 2))
            choices = [
                slice(None),
                slice(None),
                slice(start, stop),
                slice(start, None, self.rng.integers(2, 5)),
            ]
            choices += [start - length] if start < length and axis < len(shape) - 1 else []
            entries.append(choices[self.rng.integers(len(choices))])
        texts = [f"{it.start}:{it.stop}:{it.step}" if isinstance(it, slice) else str(it) for it in entries]
        return tuple(entries), ",".join(texts).replace("None", "")

    def any_storage(self, shape):
        if self.rng.random() < 0.6:
            self.say("chunks", *counted([self.rng.integers(1 + length // 5, length + 3) for length in shape]))
        if self.rng.random() < 0.5:
            self.say("gzip", self.rng.integers(10))

    def make_with_h5py(self, model, growing, **options):
        with h5py.File(self.out, "w", **options) as file:
            for number in range(6):
                name, values = (
                    f"theirs/{number}",
                    self.noise([1 + it for it in self.any_shape()], TYPES[2 * number]),
                )
                storage = {"fillvalue": 7} if values.dtype.kind != "c" else {}
                if number > 1:
                    growing[name] = int(self.rng.integers(values.ndim))
                    limits = [None if axis == growing[name] else it for axis, it in enumerate(values.shape)]
                    storage |= {"chunks": tuple(1 + it // 3 for it in values.shape), "maxshape": limits}
                    storage |= {"compression": "gzip" if number % 2 else None, "shuffle": number > 3}
                dataset = file.create_dataset(name, values.shape, values.dtype, **storage)
                if number % 3 == 1:
                    dataset[...] = values
                model[name] = dataset[()]

    def any_change(self, model, growing, listed):
        """Lists a change of a dataset that is not yet `listed`, and makes it in the model."""
        name = self.rng.choice([*sorted(set(model) - listed), *[f"ours/{self.arrays % 3}/{self.arrays}"] * 6])
        listed.add(name)
        if name not in model:
            values, way = self.noise(self.any_shape(), self.rng.choice(TYPES)), self.rng.integers(4)
            model[name] = self.array(values)
            if way == 0:
                self.say("with_array", name)
            elif way == 1:
                growing[name] = int(self.rng.integers(values.ndim))
                self.say("append", name, growing[name])
            elif way == 2:
                growing[name], model[name] = "stack", values[None]
                self.say("stack", name)
            else:
                self.say("with_zeros", name, CODES[values.dtype], *counted(values.shape))
                model[name] = np.zeros_like(values)
            self.any_storage(model[name].shape)
            if way < 3 or self.rng.random() < 0.5:
                return
        elif name in growing and self.rng.random() < 0.7:
            old, axis = model[name], growing[name]
            if axis == "stack":
                model[name] = np.concatenate([old, self.array(self.noise(old.shape[1:], old.dtype))[None]])
                self.say("stack", name)
            else:
                shape = [self.rng.integers(9) if at == axis else it for at, it in enumerate(old.shape)]
                model[name] = np.concatenate([old, self.array(self.noise(shape, old.dtype))], axis)
                self.say("append", name, axis)
            return
        index, text = self.any_slice(model[name].shape)
        model[name][index] = self.array(self.noise(model[name][index].shape, model[name].dtype))
        self.say("with_slice", name, text)

    def test_random_additions_and_reads_agree_with_numpy(self):
        kinds = [{}, {"libver": NEWEST}, {"userblock_size": 512}, {"track_order": True}]
        kinds += [{"fs_strategy": "fsm", "fs_persist": True}, {"fs_strategy": "page"}]
        setups = list(runtimes())
        for seed in range(max(len(kinds), len(setups))):
            self.rng, model, growing = np.random.default_rng(seed), {}, {}
            self.make_with_h5py(model, growing, **kinds[seed % len(kinds)])
            self.start(1 + (seed + 3) % 4)
            for _ in range(30):
                self.say("begin", "out.h5")
                listed = set()
                for _ in range(self.rng.integers(1, 4)):
                    self.any_change(model, growing, listed)
                self.say("add")
                name = self.rng.choice(sorted(model))
                index, text = self.any_slice(model[name].shape)
                self.read(model[name][index], name, text)
            with self.subTest(seed=seed):
                self.run_script(setups[seed % len(setups)])
                self.assert_holds(model)

    def test_large_arrays_take_many_rounds(self):
        self.start(3)
        values = self.rng.integers(0, 50, (5, 700, 900)).astype("f8")
        for name, storage in [("plain", ""), ("gzip", "gzip 1"), ("columns", "chunks 3 5 700 1")]:
            self.change(values, "with_array", name, storage or " ")
            self.read(values, name)
        self.run_script()
        self.assert_holds(dict.fromkeys(["plain", "gzip", "columns"], values))
        with h5py.File(self.out) as file:
            self.assertEqual((file["plain"].chunks, file["gzip"].compression), (None, "gzip"))
            self.assertEqual((file["columns"].chunks, file.attrs["rankweave_format"]), ((5, 700, 1), 1))

    def test_scalars_attributes_and_the_cost_of_adding(self):
        with h5py.File(self.out, "w") as file:
            file["large"] = np.zeros(1 << 20)
            file["large"].attrs["unit"] = 5
        before = self.out.stat()
        for step in range(3):
            self.say("begin out.h5 stack_real /time", step / 2, f"with_integer counts/{step}", -step)
            self.say("text_attribute /large unit", "µm" * (step + 1), "integer_attribute / shape 2 4", step)
            self.say("integer_attribute counts last 1", step, "add")
        self.run_script()
        counts = {f"counts/{step}": np.int64(-step) for step in range(3)}
        self.assert_holds({"large": np.zeros(1 << 20), "time": np.arange(3) / 2, **counts})
        with h5py.File(self.out) as file:
            self.assertEqual((file["large"].attrs["unit"], file["counts"].attrs["last"]), ("µmµmµm", 2))
            self.assertEqual({key: list(value) for key, value in file.attrs.items()}, {"shape": [4, 2]})
        self.assertEqual(self.out.stat().st_ino, before.st_ino)
        self.assertLess(self.out.stat().st_size, before.st_size + 50_000)

    def test_unusual_files(self):
        values, long_name = self.noise((6, 4), "f8"), "n" * 250
        early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with h5py.File(self.out, "w", libver=NEWEST) as file:
            file.create_dataset("implicit", data=values[:4], chunks=(2, 2), maxshape=(8, 8), dcpl=early)
        narrow = h5py.h5p.create(h5py.h5p.FILE_CREATE)
        narrow.set_sizes(4, 4)
        h5py.h5f.create(bytes(self.folder / "narrow.h5"), fcpl=narrow).close()
        self.change(values[4:], "append implicit 0")
        self.change(values, "with_zeros large 7 2 70000 70000", path="narrow.h5", refused="outgrow")
        for name in ["one", "other"]:
            self.change(values, "with_array", name, path=long_name)
        self.run_script()
        self.assert_holds({"implicit": values})
        self.assert_holds({}, self.folder / "narrow.h5")
        self.assert_holds({"one": values, "other": values}, self.folder / long_name)

    def test_numbers_are_converted_unless_that_would_change_them(self):
        small = self.rng.integers(-100, 100, (3, 4, 5))
        with h5py.File(self.out, "w") as file:
            file["small"], file["swapped"], file["real"] = small, small.astype(">i2"), small / 4
            file["huge"], file["null"] = small * 1e300, h5py.Empty("f8")
            file["complex"], file["matlab"] = small * 1j, small.T / 2
            file["matlab"].attrs["MATLAB_class"] = np.bytes_("double")
            file.create_dataset("lzf", data=small, compression="lzf")
        self.read(small.astype("i1"), "small")
        self.read(small.astype("c8"), "swapped")
        self.read(small.astype("f4") / 4, "real")
        self.read(small[1, ::2] / 2, "matlab", "1,::2")
        self.read(small / 2, "matlab")
        self.read(small, "lzf")
        self.read(small.astype("u1"), "small", refused="u8")
        self.read(small.astype("f4"), "huge", refused="large")
        self.read(np.zeros(1), "null", refused="shape")
        self.read(small, "real", refused="f64")
        self.read(small / 1, "complex", refused="complex,")
        self.read(small[:2], "small", refused="[2,")
        self.read(small[0], "small", "3", refused="axis")
        self.read(small, "absent", refused="exist")
        self.run_script()

    def test_a_refused_addition_changes_nothing(self):
        values = self.noise((4, 6), "f8")
        with h5py.File(self.out, "w") as file, h5py.File(self.folder / "other.h5", "w") as other:
            file["fixed"], file["swapped"], other["far"] = values, values.astype(">f8"), values
            file["link"], file["beyond"] = (
                h5py.ExternalLink("other.h5", "far"),
                h5py.ExternalLink("other.h5", "/"),
            )
            file["alias"] = h5py.SoftLink("/fixed")
            file.create_dataset("grows", data=values, maxshape=(None, 6))
            file.create_dataset("lzf", data=values, compression="lzf")
        (self.folder / "text.h5").write_text("mine")
        before = {path: path.read_bytes() for path in self.folder.glob("*.h5")}
        for command, word in [
            ("with_array fixed", "already"),
            ("with_array fixed/below", "group"),
            ("with_slice fixed : with_slice alias :", "same"),
            ("with_slice fixed : with_array lzf", "already"),
            ("append fixed 0", "grow"),
            ("append grows 1", "grow"),
            ("append grows 2", "axis"),
            ("stack grows", "appended"),
            ("append grows 0 append grows 0", "clashes"),
            ("with_slice fixed 1:", "slice"),
            ("with_slice fixed x", "neither"),
            ("with_slice absent :", "exist"),
            ("with_slice swapped :", "type"),
            ("with_slice lzf :", "filter"),
            ("with_slice link :", "link"),
            ("with_array beyond/new", "group"),
            ("with_array new gzip 10", "level"),
            ("with_array new chunks 1 5", "chunks"),
            ("with_zeros new 2 2 4000000000 4000000000", "large"),
            ("text_attribute absent key value", "absent"),
            ("text_attribute / rankweave_format 2", "own"),
        ]:
            self.change(-values, "with_array first gzip 4", command, refused=word)
        self.change(values, "with_array new", path="text.h5", refused="HDF5")
        self.change(values, "with_array new", path="absent/out.h5", refused="folder")
        self.change(values, "with_array new", end="write", refused="Rankweave")
        self.run_script()
        self.assertEqual({path: path.read_bytes() for path in self.folder.glob("*.h5")}, before)

        self.start(2)
        self.change(values, "with_array new", refused="open")
        with h5py.File(self.out, "r", locking=True):
            self.run_script()

    @unittest.skipUnless(shutil.which("gfortran"), "gfortran is not installed")
    def test_from_fortran(self):
        sources = [ROOT / "include/rankweave.f90", ROOT / "tests/embed/arrays.f90"]
        done = self.launch(
            3, build(self.folder / "program", "mpifort", "-std=f2018", "-fcheck=all", *sources)
        )
        self.assertEqual(done.stdout, "passed\n" * 3, done.stderr)
        i, j, k = np.indices((4, 5, 7)) + 1
        field = i + 10.0 * j + 100 * k
        self.assert_holds({"u": np.stack([field, field]), "time": np.array([0.5, 1.0]), "steps": np.int64(2)})

    @unittest.skipUnless(FFT.exists(), "the examples have not been built")
    def test_the_fft_example(self):
        for ranks, shape in [(4, (12, 10, 9)), (3, (2, 7, 16))]:
            field = self.random(shape, "f8")
            with h5py.File(self.folder / "in.h5", "w") as file:
                file["u"] = field
            done = self.launch(ranks, FFT, "in.h5", "out.h5", "3")
            self.assertEqual(done.returncode, 0, done.stderr)
            squares = sum(it**2 for it in np.ix_(*(2 * np.pi * np.fft.fftfreq(it, 1 / it) for it in shape)))
            spectrum, times = np.fft.fftn(field), 1e-4 * np.arange(1, 4)
            snapshots = np.stack([np.fft.ifftn(spectrum * np.exp(-time * squares)).real for time in times])
            with h5py.File(self.out) as file:
                self.assert_close(file["spectrum"][()], spectrum, "c16")
                self.assert_close(file["u"][()], snapshots, "f8")
                self.assert_close(file["time"][()], times, "f8")
