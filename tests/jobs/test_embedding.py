"""The installed libraries, from C, C++, Fortran and an unmodified ScaLAPACK program."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import h5py
import numpy as np
from harness import BACKENDS, COMMAND, MPIRUN, ROOT, JobTest, gemm, runtimes, source

EXAMPLES, HERE = ROOT / "apps/examples", ROOT / "tests/embed"
TESTERS = next(Path("/usr/lib").glob("*/scalapack/openmpi-tests/PBLAS"), None)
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
        self.compile("mpicc", HERE / "calls.c")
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


@unittest.skipUnless(TESTERS, "scalapack-mpi-test is not installed")
class DropIn(Installed):
    def counted(self, ranks, *program, backend=BACKENDS[0], least="0", preload=True, gemm=""):
        """The report, and each rank's calls that were handled and forwarded. The launcher gets the library too."""
        environment = {
            "RANKWEAVE_SCALAPACK_STATS": "1",
            "RANKWEAVE_RUNTIME": f"backend={backend}",
            "RANKWEAVE_SCALAPACK_GEMM": gemm,
            "OPENBLAS_NUM_THREADS": "1",
        }
        environment.update(
            {"LD_PRELOAD": str(self.prefix / "lib/librankweave_scalapack.so")} if preload else {}
        )
        environment.update({"RANKWEAVE_SCALAPACK_MIN_FLOPS": least} if least else {})
        report = self.launch(ranks, *program, **environment)
        counts = re.findall(r"^rankweave: p\?gemm handled (\d+) forwarded (\d+)$", report, re.MULTILINE)
        self.assertEqual(len(counts), ranks, report)
        return report, sorted((int(handled), int(forwarded)) for handled, forwarded in counts)

    def check_tester(self, letter, text, problems, **more):
        (self.folder / f"P{letter.upper()}BLAS3TST.dat").write_text(text)
        report, counts = self.counted(4, TESTERS / f"{letter}pb3tst", **more)
        # Total, passed, failed and skipped.
        self.assertRegex(report, rf"P.GEMM +{4 * problems} +{4 * problems} +0 +0")
        self.assertNotRegex(report, r"\* FAILED|ERROR|[Ww]rong")
        return report, counts

    def test_the_pblas_testers_with_their_own_input(self):
        for letter in "sdcz":
            text = (TESTERS / f"P{letter.upper()}BLAS3TST.dat").read_text()
            report, counts = self.check_tester(letter, text, 4)
            self.assertIn("Error-exit tests completed", report)
            # The grids have 4, 2, 2 and 4 ranks. The error-exit tests are forwarded.
            self.assertEqual([handled for handled, _ in counts], [8, 8, 16, 16])

    def test_the_pblas_testers_with_any_blocks_offsets_and_sources(self):
        count = 20
        for letter, backend in zip("sdcz", 4 * BACKENDS, strict=False):
            lines = (TESTERS / f"P{letter.upper()}BLAS3TST.dat").read_text().splitlines()

            def put(label, values, lines=lines):
                (index,) = (index for index, line in enumerate(lines) if line.rstrip().endswith(label))
                lines[index] = f"{' '.join(map(str, values))} {label}"

            def draw(label, choices):
                put(f"values of {label}", self.rng.choice(choices, count))

            put("test error exits", "F")
            put("values of P", [2, 2, 2, 2])
            put("values of Q", [2, 2, 2, 2])
            put("number of tests problems", [count])
            for label, letters in {
                "DIAG": "N",
                "SIDE": "L",
                "UPLO": "U",
                "TRANSA": "NTC",
                "TRANSB": "NTC",
            }.items():
                draw(label, [f"'{one}'" for one in letters])
            for label in "MNK":
                draw(label, [0, 1, 2, *range(3, 40, 2)])
            for matrix in "ABC":
                for label in ("M", "N"):
                    draw(f"{label}_{matrix}", range(55, 60))
                for label in ("IMB", "INB", "MB", "NB"):
                    draw(f"{label}_{matrix}", [1, 2, 3, 5, 8, 13, 100])
                for label in ("RSRC", "CSRC"):
                    draw(f"{label}_{matrix}", [0, 0, 1, 1, -1])
                for label in "IJ":
                    draw(f"{label}{matrix}", range(1, 15))
            text = re.sub(r"^(P.(?!GEMM)\w+ +)T", r"\1F", "\n".join(lines), flags=re.MULTILINE)
            _, counts = self.check_tester(letter, text + "\n", count, backend=backend)
            self.assertEqual(counts, [(4 * count, 0)] * 4)

    def test_a_program_that_loads_scalapack_for_itself(self):
        call(
            "mpicc",
            "-shared",
            "-fPIC",
            HERE / "pdgemm.c",
            "-lscalapack-openmpi",
            "-o",
            "own.so",
            cwd=self.folder,
        )
        program = [sys.executable, "-c", "import ctypes; ctypes.CDLL('./own.so').main(0, None)"]
        self.assertEqual([sum(self.counted(4, *program, least=least)[1][0]) for least in ("0", None)], [5, 5])

    def test_grids_of_any_order_on_some_ranks_and_with_reused_numbers(self):
        call(
            "mpicc",
            *STRICTLY,
            "-O1",
            HERE / "pdgemm.c",
            "-lscalapack-openmpi",
            "-o",
            "plain",
            cwd=self.folder,
        )
        calls = [5, 6, 6, 6]
        self.assertEqual(
            self.counted(4, "./plain", "grids", backend=BACKENDS[-1])[1], [(count, 0) for count in calls]
        )
        self.assertEqual(self.counted(4, "./plain", "grids", least=None)[1], [(0, count) for count in calls])
        # However small a reproducible product is, ScaLAPACK cannot do it.
        _, counts = self.counted(4, "./plain", "grids", least=None, gemm="reproducible=true")
        self.assertEqual(counts, [(count, 0) for count in calls])
        self.compile(
            "mpicc",
            HERE / "pdgemm.c",
            *self.flags("--libs-only-L"),
            "-lrankweave_scalapack",
            "-lscalapack-openmpi",
        )
        _, counts = self.counted(
            2, "./program", "time", "N", 600, 600, 600, 32, 1, 1, least=None, preload=False
        )
        self.assertEqual(counts, [(2, 0)] * 2)
        report = self.launch(
            4,
            "./program",
            "grids",
            status=1,
            RANKWEAVE_RUNTIME="bakend=cpu",
            RANKWEAVE_SCALAPACK_MIN_FLOPS="0",
        )
        self.assertEqual(report.count("rankweave: RANKWEAVE_RUNTIME"), 1, report)
