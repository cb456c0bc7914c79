"""The installed libraries, from C, C++ and Fortran."""

import re
import sys

import h5py
import numpy as np
from harness import BACKENDS, ROOT, gemm, runtimes, source
from installed import EXAMPLES, HERE, Installed, call, needs


class Languages(Installed):
    def test_the_header_the_module_and_the_library_agree(self):
        header = (self.prefix / "include/rankweave.h").read_text()
        declared = set(re.findall(r"^(?:int|const char\*) (rankweave_\w+)\(", header, re.MULTILINE))
        exported = call(
            "nm", "-D", "--defined-only", "--format=just-symbols", self.prefix / "lib/librankweave.so"
        )
        self.assertEqual(set(exported.split()), declared)
        call(sys.executable, ROOT / "scripts/generate_fortran.py", "--check")
        module = (self.prefix / "include/rankweave.f90").read_text()
        self.assertEqual(
            set(re.findall(r'(?:function |name=")(rankweave_\w+)', module)), declared | {"rankweave_init"}
        )
        self.assertEqual(
            re.findall(r"#define (\w+) (\d+)", header), re.findall(r"(RANKWEAVE_\w+) = (\d+)", module)
        )

    @needs("mpicxx")
    def test_the_c_example_as_c_and_as_cpp(self):
        i, j = np.indices((300, 300))
        a = (7 * i + 3 * j + i * j) % 11 - 5.0
        cpp = ["mpicxx", "-DOMPI_SKIP_MPICXX", "-x", "c++"]
        for compiler, backend, ranks in [
            (["mpicc", "-std=c99", "-pedantic"], BACKENDS[-1], 4),
            (cpp, BACKENDS[0], 3),
        ]:
            self.compile(*compiler, EXAMPLES / "embed.c")
            report = self.launch(ranks, "./program", "out.h5", f"backend={backend}")
            self.assertRegex(report, r"\ARankweave .* all results are right\n\Z")
            with h5py.File(self.folder / "out.h5") as file:
                self.assert_same(file["gram"][()], a.T @ a)

    @needs("gfortran", "cmake")
    def test_the_fortran_example_by_pkg_config_and_both_by_cmake(self):
        self.compile(
            "mpifort",
            "-std=f2018",
            "-fcheck=all",
            *self.flags("--variable=fortran_module"),
            EXAMPLES / "embed.f90",
        )
        call("cmake", EXAMPLES, f"-DCMAKE_PREFIX_PATH={self.prefix}", "-B", "build", cwd=self.folder)
        call("cmake", "--build", "build", cwd=self.folder)
        for ranks, program in [(2, "build/embed_c"), (1, "build/embed_fortran"), (3, "./program")]:
            self.assertIn("all results are right", self.launch(ranks, program, "out.h5"))
        i = np.arange(1, 50 * 90 + 1).reshape((50, 90), order="F")
        with h5py.File(self.folder / "out.h5") as file:
            self.assert_same(file["A"][()], 7 * i % 11 - 5 + 1j * (i % 3))

    @needs("gfortran")
    def test_the_fortran_halo_example(self):
        module = self.flags("--variable=fortran_module")
        self.compile("mpifort", "-std=f2018", "-fcheck=all", *module, EXAMPLES / "halo.f90")
        for ranks, blocks in [(1, "1 x 1 x 1"), (8, "2 x 2 x 2")]:
            self.assertEqual(self.launch(ranks, "./program"), f"{blocks} blocks: all results are right\n")

    def test_random_calls_and_groups_agree_with_a_model(self):
        self.compile("mpicc", "-O1", HERE / "random_groups.c")
        plan, seeds = ROOT / "configs/plans/ring_allreduce_4.json", 45
        for index, runtime in enumerate(runtimes()):
            for ranks, plans in [(3, []), (4, [plan])]:
                first = (2 * index + ranks) * seeds
                report = self.launch(ranks, "./program", f"{runtime}; timeout=1m", first, seeds, *plans)
                self.assertEqual(report, "passed\n" * ranks)

    def test_the_calls_that_the_model_leaves_out(self):
        for program in ["calls.c", "group_lifetimes.c", "matrices.c"]:
            self.compile("mpicc", HERE / program)
            for runtime in runtimes():
                self.assertEqual(self.launch(3, "./program", f"{runtime}; timeout=1m"), "passed\n" * 3)

    def test_enqueuing_and_sizes_on_the_device(self):
        self.compile("mpicc", HERE / "streams.c")
        for runtime in runtimes():
            self.assertEqual(self.launch(2, "./program", f"{runtime}; timeout=1m"), "passed\n" * 2)

    @needs("gfortran")
    def test_the_same_from_fortran(self):
        self.compile("mpifort", *self.flags("--variable=fortran_module"), HERE / "experts.f90")
        self.assertEqual(self.launch(1, "./program"), "passed\n")

    @needs("gfortran")
    def test_fortran_strings_and_factors_are_converted(self):
        self.compile("mpifort", *self.flags("--variable=fortran_module"), HERE / "factors.f90")
        self.assertEqual(self.launch(1, "./program"), "passed\n")

    def test_wrong_calls_are_errors_on_all_ranks(self):
        a = self.rng.integers(-4, 5, (6, 6))
        self.store(A=a, complex=a + 1j)
        (self.folder / "notes.txt").write_text("mine")
        self.write_job(gemm(source("A"), source("A")))
        self.compile("mpicc", HERE / "misuse.c")
        expected = a.astype("f4")
        expected[3:6, 1:3] = 2 * a[1:4, 2:6] @ a[0:4, 0:2]
        for backend, ranks in [(BACKENDS[0], 2), (BACKENDS[-1], 4)]:
            report = self.launch(
                ranks,
                "./program",
                f"backend={backend}; timeout=1m",
                ROOT / "configs/plans/bruck.json",
                "job.toml",
            )
            self.assertEqual(report, "passed\n" * ranks)
            with h5py.File(self.folder / "out.h5") as out, h5py.File(self.folder / "job.h5") as job:
                self.assert_same(out["C"][()], expected)
                self.assert_same(job["C"][()], 1.0 * a @ a)
        self.assertEqual([(self.folder / "notes.txt").read_text(), *self.folder.glob("*.part")], ["mine"])
