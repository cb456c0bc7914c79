"""Files whose stored numbers are not simply their values: those of netCDF, MATLAB and PyTables, and virtual datasets."""

import os
import subprocess

import h5py
import numpy as np
from harness import COMMAND, MPIRUN, ROOT, JobTest, add, alltoallv, gemm, source

NAN = np.nan
# The stored numbers, the attributes, and what netCDF4-python 1.7 shows for them.
PACKED = [
    (np.int16([0, 100, 300]), {"scale_factor": [0.5], "add_offset": [10.0]}, np.float64([10, 60, 160])),
    (np.int16([1, -32767, 3]), {"scale_factor": np.float32(0.1)}, np.float32([1, NAN, 3]) * np.float32(0.1)),
    (np.int32([1, 3]), {"scale_factor": np.float32(0.1)}, np.float64([1, 3]) * float(np.float32(0.1))),
    (np.int8([1, -127, -1]), {"_Unsigned": np.bytes_("true")}, np.float64([1, 129, 255])),
    (np.int8([1, -127, -1]), {"_Unsigned": "True", "_FillValue": np.int8(-1)}, np.float64([1, 129, NAN])),
    (np.int8([1, -127]), {"_Unsigned": "false"}, np.float64([1, -127])),
    (np.int16([1, -32767, 4]), {"_FillValue": np.int16(4)}, np.float64([1, -32767, NAN])),
    (np.array([1, 2, 3], ">f4"), {"missing_value": np.array([1, 3], ">f4")}, np.float32([NAN, 2, NAN])),
    (np.float32([1, 1e20, 9.96921e36]), {"missing_value": 1e20}, np.float32([1, 1e20, NAN])),
    (np.float64([1, 2, 4]), {"_FillValue": NAN, "valid_range": [2.0, 3.0]}, np.float64([NAN, 2, NAN])),
    (np.int16([1, 2]), {"add_offset": 1.0, "valid_max": np.int16(1)}, np.float64([2, NAN])),
    (np.int64([-(2**63), 2 - 2**63]), {"_FillValue": 2 - 2**63}, np.float64([-(2**63), NAN])),
]


class Conventions(JobTest):
    def store_with(self, name, array, **attributes):
        with h5py.File(self.folder / "in.h5", "a") as file:
            file.create_dataset(name, data=array).attrs.update(attributes)

    def test_packed_and_missing_values_are_decoded_and_survive_a_move(self):
        steps = []
        for index, (stored, attributes, _) in enumerate(PACKED):
            self.store_with(f"d{index}", stored, **attributes)
            steps += [
                add(source(f"d{index}"), result=f"read{index}"),
                alltoallv(source(f"d{index}"), f"moved{index}", destination=[1] * len(stored)),
                add({"result": f"moved{index}"}, result=f"again{index}"),
                add(source(f"d{index}", decode=False), result=f"raw{index}", dtype="f64"),
            ]
        self.write_job(*steps)
        found = self.run_job(ranks=2)
        for index, (stored, attributes, shown) in enumerate(PACKED):
            with self.subTest(attributes=attributes), h5py.File(self.folder / "out.h5") as file:
                for values in (found[f"read{index}"], found[f"again{index}"]):
                    self.assert_same(np.isnan(values), np.isnan(shown))
                    self.assert_same(np.nan_to_num(values), np.nan_to_num(shown))
                self.assert_same(found[f"moved{index}"], stored)
                self.assert_same(found[f"raw{index}"], stored.astype("f8"))
                for key, value in attributes.items():
                    kept = file[f"moved{index}"].attrs[key]
                    np.testing.assert_array_equal(kept, value.decode() if isinstance(value, bytes) else value)

    def test_a_collective_that_adds_takes_the_values(self):
        stored = self.rng.integers(-999, 999, (4, 8)).astype("i2")
        self.store_with("a", stored, scale_factor=0.5, add_offset=10.0)
        plan = ROOT / "configs/plans/ring_allreduce_4.json"
        self.write_job({"op": "collective", "plan": plan, "send": source("a"), "result": "/sum"})
        self.assert_same(self.run_job(ranks=4)["sum"], np.tile((stored / 2 + 10).sum(axis=0), (4, 1)))

    def test_a_collective_adds_integers_with_a_fill_value_exactly(self):
        stored = self.rng.integers(2**59, 2**60, (4, 8))
        self.store_with("whole", stored, _FillValue=-1)
        self.store_with("gaps", stored, _FillValue=stored[2, 3])
        step = {"op": "collective", "plan": ROOT / "configs/plans/ring_allreduce_4.json", "result": "/sum"}
        self.write_job({**step, "send": source("whole")})
        self.assert_same(self.run_job(ranks=4)["sum"], np.tile(stored.sum(axis=0), (4, 1)))
        self.write_job({**step, "send": source("gaps")})
        self.assert_refused(["`_FillValue`"], ranks=4)

    def test_a_checked_product_refuses_missing_values(self):
        self.store_with("gaps", [[1.0, 2.0], [-9999.0, 4.0]], _FillValue=[-9999.0])
        self.write_job(gemm(source("gaps"), {"identity": 2}))
        self.assert_refused(["/gaps", "`_FillValue`", "-9999"])
        product = self.run_job("--set", "step.1.verify=false", ranks=2)["C"]
        self.assertEqual((list(product[0]), list(np.isnan(product[1]))), ([1, 2], [True, True]))

    def test_booleans_are_numbers_also_after_a_move(self):
        mask = self.rng.random((5, 3)) < 0.5
        self.store(enum=mask)
        with h5py.File(self.folder / "in.h5", "a") as file:
            for name, bits, kind in [
                (b"bits", h5py.h5t.STD_B8LE, "u1"),
                (b"wide", h5py.h5t.STD_B16BE, ">u2"),
            ]:
                dataset = h5py.h5d.create(file.id, name, bits, h5py.h5s.create_simple(mask.shape))
                dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, mask.astype(kind), bits)
        moves = [alltoallv(source(name), name, destination=[1] * 5) for name in ("enum", "bits")]
        wheres = [source("bits"), source("wide"), {"result": "enum"}, {"result": "bits"}]
        self.write_job(*moves, *(gemm(where, {"identity": 3}, f"r{at}") for at, where in enumerate(wheres)))
        found = self.run_job(ranks=2)
        self.assert_same(found["enum"], mask)
        for at in range(len(wheres)):
            self.assert_same(found[f"r{at}"], 1.0 * mask)

    def test_what_only_stands_in_for_values_is_never_read_as_them(self):
        self.store_with("table", np.uint32([[0xDD000000, 2, 1, 1, 1, 1]]), MATLAB_class=np.bytes_("table"))
        self.store_with("odd", [1.0], scale_factor="half")
        self.store(
            **{"_nc4_non_coord_x": [5.0, 6.0], "csr/indices": [0], "csr/indptr": [0, 1], "mat/jc": [0]}
        )
        with h5py.File(self.folder / "in.h5", "a") as file:
            for name in "xy":
                label = "This is a netCDF dimension but not a netCDF variable.         2"
                file.create_dataset(name, (2,), ">f4").make_scale(label)
        self.write_job(add(source("x")))
        self.assert_same(self.run_job(ranks=2)["sum"], np.float64([5, 6]))
        for name, words in {
            "y": "netCDF dimension",
            "table": "class `table`",
            "odd": "`scale_factor`",
            "csr": "sparse",
            "mat": "sparse",
        }.items():
            self.write_job(add(source(name)))
            self.assert_refused([f"/{name}", words], ranks=None)

    def test_a_virtual_dataset_needs_the_parts_that_are_read(self):
        a = self.random((4, 2), "f8")
        self.store(first=a[:2])
        with h5py.File(self.folder / "in.h5", "a") as file:
            whole, nested = h5py.VirtualLayout((4, 2), "f8"), h5py.VirtualLayout((4, 2), "f8")
            whole[:2] = h5py.VirtualSource(".", "first", shape=(2, 2))
            whole[2:] = h5py.VirtualSource("/moved/away/second.h5", "rows", shape=(3, 2))[1:]
            nested[:] = h5py.VirtualSource(".", "whole", shape=(4, 2))
            file.create_virtual_dataset("whole", whole)
            file.create_virtual_dataset("nested", nested)
        self.write_job(add(source("whole", slice=":2")))
        self.assert_same(self.run_job(ranks=2)["sum"], a[:2])
        self.write_job(add(source("nested")))
        self.assert_refused(["/nested", "second.h5", "missing"])
        for words, datasets in [
            ("no such dataset", {"other": a}),
            ("too small", {"rows": a[:2]}),
            ("", {"rows": a[1:]}),
        ]:
            with h5py.File(self.folder / "second.h5", "w") as file:
                file.update(datasets)
            if words:
                self.assert_refused(["second.h5", words])
        self.assert_same(self.run_job(ranks=2)["sum"], a)

    def test_interleaved_parts_that_may_grow_are_found_through_a_link(self):
        a, inner = self.random((6, 2), "f8"), self.folder / "inner"
        inner.mkdir()
        layout = h5py.VirtualLayout((6, 2), "f8", maxshape=(None, 2))
        for first in (0, 1):
            with h5py.File(inner / f"part{first}.h5", "w") as file:
                rows = h5py.VirtualSource(file.create_dataset("rows", data=a[first::2], maxshape=(None, 2)))
            rows.path = f"part{first}.h5"
            layout[first : h5py.h5s.UNLIMITED : 2] = rows[: h5py.h5s.UNLIMITED]
        with h5py.File(inner / "whole.h5", "w") as file:
            file.create_virtual_dataset("a", layout)
        (self.folder / "in.h5").symlink_to(inner / "whole.h5")
        self.write_job(add(source("a")))
        self.assert_same(self.run_job(ranks=2)["sum"], a)
        (inner / "part0.h5").unlink()
        self.assert_refused(["part0.h5", "missing"])
        self.write_job(add(source("a", slice="1::2")))
        self.assert_same(self.run_job(ranks=2)["sum"], a[1::2])

    def test_raw_storage_that_is_cut_short(self):
        (self.folder / "raw.bin").write_bytes(np.float64([9, 1, 2]).tobytes())
        with h5py.File(self.folder / "in.h5", "w") as file:
            file.create_dataset("a", (4,), "f8", external=[("raw.bin", 8, h5py.h5f.UNLIMITED)])
        self.write_job(add(source("a", slice=":3")))
        self.assert_refused(["raw.bin", "32 bytes"])
        self.write_job(add(source("a", slice=":2")))
        self.assert_same(self.run_job(ranks=2)["sum"], np.float64([1, 2]))

    def test_a_file_of_a_newer_hdf5_says_so(self):
        self.store(a=np.eye(2))
        with (self.folder / "in.h5").open("r+b") as file:
            # The superblock's version follows the signature.
            file.seek(8)
            file.write(b"\x63")
        self.write_job(add(source("a")))
        self.assert_refused(["in.h5", "newer HDF5"])

    def test_an_input_that_changes_during_the_run_is_an_error(self):
        square = {"random": [4, 4]}
        slow = {**os.environ, **self.preload("slow_disk.c"), "SLOW_CALL": "fdatasync", "SLOW_SECONDS": "1"}
        # A product's input is read ahead, and a sum's is not.
        for last in (gemm(source("a"), square, "/last"), add(source("a"))):
            with h5py.File(self.folder / "in.h5", "w") as file:
                file["a"] = np.eye(4)
            with h5py.File(self.folder / "new.h5", "w") as file:
                file["a"] = np.ones((6, 6))
            self.write_job(*(gemm(square, square, f"r{index}") for index in range(2)), last)
            options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            command = [MPIRUN, "-n", "2", COMMAND, "run", "job.toml"]
            with subprocess.Popen(command, cwd=self.folder, env=slow, text=True, **options) as job:
                self.assertTrue(any(line.startswith("step 1") for line in job.stdout))
                (self.folder / "new.h5").replace(self.folder / "in.h5")
                self.assertIn("in.h5 has changed", job.stdout.read())
            self.assertEqual(job.returncode, 2)
            self.assertFalse((self.folder / "out.h5").exists())
