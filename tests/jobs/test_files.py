"""What is read, and how the output comes into being."""

import os
import unittest

import h5py
import numpy as np
from harness import BACKENDS, CORPUS, JobTest, alltoallv, gemm, needs_corpus, source

RANDOM = {"random": [6, 6]}


def as_numbers(values):
    """A compound of two parts as complex numbers."""
    names = values.dtype.names
    return values[names[0]] + 1j * values[names[1]] if names else values


class Reading(JobTest):
    def assert_read_as(self, cases, *arguments):
        """Multiplies each source by an identity, and expects its array."""
        self.store(**{f"eye{cols}": np.eye(cols) for cols in {array.shape[1] for _, array in cases}})
        self.write_job(
            *(
                gemm(where, source(f"eye{array.shape[1]}"), f"r{index}")
                for index, (where, array) in enumerate(cases)
            )
        )
        found = self.run_job(*arguments, ranks=4)
        for index, (where, array) in enumerate(cases):
            with self.subTest(source=where):
                self.assert_same(found[f"r{index}"], array.astype("c16" if array.dtype.kind == "c" else "f8"))

    @needs_corpus
    def test_every_dataset_of_the_corpus(self):
        cases = [(source("/a2x2", CORPUS / "matlab_array.mat"), np.array([[1, 3], [4, 2]]))]
        cases += [(source("/empty", CORPUS / "matlab_array.mat"), np.zeros((0, 0)))]
        for line in (CORPUS / "MANIFEST.tsv").read_text().splitlines()[1:]:
            name, dataset = line.split("\t")[:2]
            with h5py.File(CORPUS / name) as file:
                values = as_numbers(file[dataset][()])
            if dataset != "/empty":
                shown = values.T if name.endswith(".mat") else values.reshape(len(values), -1)
                cases.append((source(dataset, CORPUS / name), shown))
        self.assert_read_as(cases)

    def test_types_filters_links_and_axis_orders(self):
        values, cases = self.rng.integers(0, 100, (23, 17)), []
        with h5py.File(self.folder / "in.h5", "w") as file:
            for kind in ["i1", ">i2", "i4", ">i8", "u1", "u2", ">u4", "u8", "f2", ">f2", ">f4", ">f8"]:
                file[kind] = values.astype(kind)
            for name, more in {
                "gzip": {"compression": "gzip", "shuffle": True},
                "lzf": {"compression": "lzf"},
            }.items():
                file.create_dataset(name, data=values, chunks=(5, 4), **more)
            file["link"] = h5py.SoftLink("/gzip")
            cases += [(source(name), values) for name in file]
            for index, (re, im) in enumerate([("r", "i"), ("real", "imag"), ("real", "img"), ("re", "im")]):
                for order, fields in {"<": (re, im), ">": (im, re)}.items():
                    parts = np.zeros(
                        values.shape, [(field, order + ["f4", "f8"][index % 2]) for field in fields]
                    )
                    parts[re], parts[im] = values, 1 - values
                    file[order + im + re] = parts
                    cases.append((source(order + im + re), values + 1j * (1 - values)))
            file.create_dataset("holes", (9, 9), "f4", chunks=(2, 2), fillvalue=2.5)[:2] = 1
            file.create_dataset("unwritten", (9, 9), "f4", fillvalue=3)
            cases += [(source(name), file[name][()]) for name in ("holes", "unwritten")]
            file.create_dataset("matlab", data=values).attrs["MATLAB_class"] = np.bytes_("int64")
        cases += [(source("matlab"), values.T), (source("matlab", order="row-major"), values)]
        cases += [(source(name, order="column-major"), values.T) for name in ("i1", ">f8", "lzf")]
        self.assert_read_as(cases, "--set", "runtime.cut_at=300")

    def test_reading_ahead_and_writing_behind_make_no_mpi_call(self):
        # Only rank 0 has used HDF5 by the time that the second step's file is read ahead.
        a = self.random((40, 40), "f8")
        self.store(a=a)
        self.write_job(
            gemm(RANDOM, RANDOM, "/first", grid=[2, 1]),
            gemm(source("a"), source("a")),
        )
        found = self.run_job(
            "--set", "runtime.cut_at=256", ranks=2, environment=self.preload("mpi_threads.c")
        )
        self.assert_close(found["C"], a @ a, "f8")

    def test_nothing_is_rounded_unless_dtype_asks(self):
        exact, odd = np.array([[-(2**63), 2**53]]), np.array([[3, -(2**53) - 1]])
        self.store(exact=exact, odd=odd, long=np.array([[1, 2]], "g") / 3, eye=np.eye(2, dtype="f4"))
        self.assert_read_as([(source("exact"), exact)])
        moved = alltoallv(source("odd"), destination=[0])
        for words, before, a in [
            (["/odd", "-9007199254740993", "`dtype`"], [], source("odd")),
            (["/moved", "-9007199254740993"], [moved], {"result": "/moved"}),
            (["/long", "16 bytes", "`dtype`"], [], source("long")),
        ]:
            self.write_job(*before, gemm(a, source("eye")))
            self.assert_refused(words, keeps_draft=bool(before))
            self.write_job(*before, gemm(a, source("eye"), dtype="f64"))
            self.assert_same(
                self.run_job(ranks=None)["C"], np.array([[1, 2]]) / 3 if "/long" in words else 1.0 * odd
            )

    def test_what_is_no_matrix_is_refused_with_its_cause(self):
        self.store(
            text=np.full((2, 2), b"ab"), cube=np.zeros((2, 2, 2)), one=1.0, records=np.zeros((2, 2), "f4,f4")
        )
        with h5py.File(self.folder / "in.h5", "a") as file:
            file.create_group("group")
            file.create_dataset("odd", (2, 2), "f4", compression=32099, allow_unknown_filter=True)
            broken = file.create_dataset("broken", (2, 2), "f4", compression="gzip")
            broken.id.write_direct_chunk((0, 0), b"no gzip")
        for words, where in [
            (["/text", "text, not numbers"], source("text")),
            (["/cube", "3 dimensions"], source("cube")),
            (["/one", "0 dimensions"], source("one")),
            (["/records", "f0, f1"], source("records")),
            (["/group", "is a group"], source("group")),
            (["/odd", "filter 32099"], source("odd")),
            (["/broken", "cannot be read"], source("broken")),
            (["line 7", "/cub in", "does not exist", "/cube, "], source("cub")),
            (["nowhere.h5", "No such file"], source("a", "nowhere.h5")),
            (["job.toml", "not an HDF5 file"], source("a", "job.toml")),
        ]:
            with self.subTest(words=words):
                self.write_job(gemm(where, where))
                self.assert_refused(words)


class Writing(JobTest):
    def test_the_file_says_how_it_was_made(self):
        self.write_job(gemm(RANDOM, RANDOM, grid=[2, 1]))
        self.run_job(ranks=2)
        with h5py.File(self.folder / "out.h5") as file:
            root, made = dict(file.attrs), dict(file["C"].attrs)
        self.assertEqual((root["rankweave_format"], root["job"]), (1, (self.folder / "job.toml").read_text()))
        self.assertEqual(self.command("--version").stdout.split()[-1], root["rankweave_version"])
        self.assertEqual(
            (made["backend"], list(made["grid"]), made["rate_unit"]), (BACKENDS[-1], [2, 1], "GFLOP/s")
        )
        self.assertAlmostEqual(made["rate"] * made["seconds"] * 1e9, 2 * 6**3)
        self.assertLess(made["residual"], 1e-15)

    def test_the_file_has_the_settings_and_the_profile(self):
        self.write_job(gemm(RANDOM, RANDOM))
        (self.folder / "here.toml").write_text("[runtime]\nthreads = 1\n")
        self.run_job(
            "--set", "step.1.alpha=777", "--set", "step.1.transa=T", "--profile", "here.toml", ranks=2
        )
        with h5py.File(self.folder / "out.h5") as file:
            self.assertEqual(list(file.attrs["settings"]), ["step.1.alpha=777", "step.1.transa=T"])
            self.assertEqual(file.attrs["profile"], "[runtime]\nthreads = 1\n")

    def test_only_an_earlier_output_is_replaced_without_force(self):
        self.store(a=np.eye(2))
        self.write_job(gemm(source("a"), source("a")))
        (self.folder / "alias.h5").symlink_to("in.h5")
        (self.folder / "out.h5").write_text("a thesis")
        self.assert_refused(["out.h5", "not a Rankweave output", "--force"])
        for name in ["in.h5", "alias.h5", "job.toml"]:
            self.assert_refused(["a file that the job reads"], "--output", name)
        self.assert_refused(["not a file"], "--output", self.folder, "--force")
        self.assert_refused(["folder", "missing"], "--output", "missing/out.h5")
        self.assert_refused(
            ["cannot write /proc/out.h5"], "--output", "/proc/out.h5", "--dry-run", ranks=None
        )
        self.run_job("--force", ranks=2)
        self.assert_same(self.run_job("--set", "step.1.alpha=3", ranks=2)["C"], 3 * np.eye(2))

        self.write_job(gemm(source("C", "out.h5"), source("C", "out.h5")))
        self.assert_refused(["a file that the job reads"])
        self.assert_same(self.run_job("--force", ranks=2)["C"], 9 * np.eye(2))

    def test_a_file_behind_a_link_or_a_virtual_dataset_is_an_input(self):
        self.write_job(gemm(RANDOM, RANDOM))
        self.run_job(ranks=None)
        with h5py.File(self.folder / "in.h5", "w") as file:
            file["linked"] = h5py.ExternalLink("out.h5", "/C")
            layout = h5py.VirtualLayout((6, 6), "f8")
            layout[:] = h5py.VirtualSource("out.h5", "/C", (6, 6))
            file.create_virtual_dataset("virtual", layout)
        for name in ["linked", "virtual"]:
            self.write_job(gemm(source(name), RANDOM))
            self.assert_refused(["a file that the job reads"])

    def test_a_replaced_output_keeps_its_permissions(self):
        self.write_job(gemm(RANDOM, RANDOM))
        self.run_job(ranks=None)
        (self.folder / "out.h5").chmod(0o600)
        self.run_job(ranks=None)
        self.assertEqual((self.folder / "out.h5").stat().st_mode & 0o777, 0o600)

    def test_a_rank_that_stops_while_writing_ends_the_job(self):
        if "serial" in self.command("info").stdout:
            self.skipTest("this HDF5 makes no collective calls")
        self.write_job(gemm(RANDOM, RANDOM))
        environment = self.preload("stop_in_write.c")
        self.assert_refused(
            ["timed out", "MPI-IO", "rank 1 has stopped"],
            "--set",
            "runtime.timeout=2s",
            status=1,
            environment=environment,
        )

    def test_a_failed_check_keeps_the_earlier_output(self):
        self.store(huge=np.full((3, 3), 1e30, "f4"), nan=np.full((3, 3), np.nan))
        self.write_job(gemm(RANDOM, RANDOM))
        self.run_job(ranks=2)
        self.write_job(gemm(RANDOM, RANDOM), gemm(source("huge"), source("huge"), "/overflow"))
        done = self.assert_refused(["step 2", "NaN or infinity"], status=3)
        self.assertTrue(done.stdout.splitlines()[-1].startswith("FAILURE: step 2"), done.stdout)
        self.write_job(gemm(source("huge"), source("nan")))
        self.assert_refused(["B holds NaN", "verify = false"], keeps_draft=True)

    def test_names_that_mpi_io_cannot_take(self):
        self.store(a=np.arange(36.0).reshape(6, 6))
        for folder in ["é and space", "run:1", "x" * 250]:
            (self.folder / folder).mkdir()
            (self.folder / folder / "in.h5").hardlink_to(self.folder / "in.h5")
            self.write_job(gemm(source("a", f"{folder}/in.h5"), source("a"), block=[1, 2]))
            self.command("run", "job.toml", "--output", f"{folder}/out.h5", ranks=4)
            with h5py.File(self.folder / folder / "out.h5") as file:
                self.assert_same(file["C"][()], np.linalg.matrix_power(np.arange(36.0).reshape(6, 6), 2))

    def test_a_file_system_that_refuses_locks(self):
        environment = self.preload("no_locks.c")
        a = self.random((40, 40), "f8")
        self.store(a=a)
        self.write_job(gemm(source("a"), source("a"), block=[3, 3]))
        for ranks in (None, 4):
            self.assert_close(self.run_job(ranks=ranks, environment=environment)["C"], a @ a, "f8")

    def writers_of_a_job(self, *, nodes, **environment):
        """Runs a job with each way of writing under a pretended NFS client, and returns the ranks that wrote."""
        a, owner = self.rng.integers(-3, 4, (51, 51)).astype("f8"), np.arange(51) % 2
        records = np.array([(index, b"x%d" % index) for index in range(51)], "i2,S5")
        self.store(a=a, owner=owner, records=records)
        self.write_job(
            gemm(source("a"), source("a"), "/behind", grid=[2, 1]),
            gemm(source("a"), source("a"), "/cyclic", grid=[1, 2], block=[3, 3]),
            alltoallv(source("records"), destination=source("owner")),
        )
        settings = ["--set", f"runtime.pretend_nodes={nodes}", "--set", "runtime.cut_at=8000"]
        found = self.run_job(*settings, ranks=2, environment=self.preload("nfs_client.c") | environment)
        self.assert_same(found["behind"], a @ a)
        self.assert_same(found["cyclic"], a @ a)
        self.assert_same(found["moved"], records[np.argsort(owner, kind="stable")])
        writers = set((self.folder / "writers").read_text().split())
        for name in ["in.h5", "writers"]:
            (self.folder / name).unlink()
        return writers

    def test_one_rank_writes_for_several_nodes_on_nfs(self):
        self.assertEqual(self.writers_of_a_job(nodes=2, IS_NFS="1", STALE_PAGES="1"), {"0"})

    def test_every_rank_writes_where_caches_are_coherent(self):
        self.assertEqual(self.writers_of_a_job(nodes=2), {"0", "1"})
        self.assertEqual(self.writers_of_a_job(nodes=1, IS_NFS="1"), {"0", "1"})

    @unittest.skipUnless(os.environ.get("RANKWEAVE_TEST_SLOW"), "needs 5 GB: make test-slow")
    def test_one_rank_reads_and_writes_over_2_gib(self):
        rows = np.arange(2**28 + 7, dtype="u8")
        self.store(rows=rows)
        self.write_job(alltoallv(source("rows"), counts=[[0, len(rows)], [0, 0]]))
        self.assert_same(self.run_job(ranks=2)["moved"], rows)
