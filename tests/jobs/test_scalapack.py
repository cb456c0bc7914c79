"""The drop-in, under ScaLAPACK's own testers and under tests/embed/scalapack.c."""

import os
import re
import sys
import unittest
from pathlib import Path

import numpy as np
from array_script import LIBRARIES
from harness import BACKENDS, MPIRUN, JobTest
from installed import HERE, STRICTLY, Installed, call

DEBIANS = next(Path("/usr/lib").glob("*/scalapack/openmpi-tests/PBLAS"), None)
TESTERS = Path(os.environ["RANKWEAVE_TEST_PBLAS"]) if "RANKWEAVE_TEST_PBLAS" in os.environ else DEBIANS
MPICH = next(Path("/usr/lib").glob("*/libscalapack-mpich.so.2*"), None)
DROP_IN = LIBRARIES / "librankweave_scalapack.so"
REAL = ["gemm", "symm", "syrk", "geadd"]
FAMILIES = {"s": REAL, "d": REAL, "c": [*REAL, "hemm", "herk"], "z": [*REAL, "hemm", "herk"]}


def counts(report, family="gemm"):
    """Each rank's calls that were handled and forwarded."""
    found = re.findall(rf"^rankweave: p\?{family} handled (\d+) forwarded (\d+)$", report, re.MULTILINE)
    return sorted((int(handled), int(forwarded)) for handled, forwarded in found)


@unittest.skipUnless(TESTERS and DROP_IN.exists(), "it needs scalapack-mpi-test, and the built libraries")
class Preloaded(JobTest):
    def launch(self, ranks, *program, backend=BACKENDS[0], least="0", gemm="", status=0):
        """What the ranks print. The launcher gets the library too."""
        environment = {
            "LD_PRELOAD": str(DROP_IN),
            "RANKWEAVE_SCALAPACK_STATS": "1",
            "RANKWEAVE_RUNTIME": f"backend={backend}",
            "RANKWEAVE_SCALAPACK_GEMM": gemm,
            "OPENBLAS_NUM_THREADS": "1",
            "DEADLINE": "200",
            **({"RANKWEAVE_SCALAPACK_MIN_FLOPS": least} if least else {}),
        }
        return call(MPIRUN, "-n", ranks, *program, cwd=self.folder, status=status, **environment)

    def compile(self, *flags):
        source = HERE / "scalapack.c"
        call(
            "mpicc", *STRICTLY, "-O1", source, *flags, "-lscalapack-openmpi", "-o", "program", cwd=self.folder
        )


class Testers(Preloaded):
    def run_tester(self, letter, text, **more):
        """Returns the report, and for each family the tests that have passed. It skips an op that a routine does not have."""
        (self.folder / f"P{letter.upper()}BLAS3TST.dat").write_text(text)
        report, passed = self.launch(4, TESTERS / f"{letter}pb3tst", **more), {}
        self.assertNotRegex(report, r"\* FAILED|[Ww]rong")
        for family in FAMILIES[letter]:
            summary = re.search(rf"P.{family.upper()} +(\d+) +(\d+) +(\d+) +(\d+)", report)
            total, passed[family], failed, skipped = map(int, summary.groups())
            self.assertEqual((failed, passed[family] + skipped), (0, total), report)
            self.assertGreater(passed[family], 0)
            self.assertTrue(skipped == 0 or (letter in "cz" and family in ("syrk", "herk")), report)
        return report, passed

    def test_with_their_own_input(self):
        for letter in "sdcz":
            report, passed = self.run_tester(letter, (TESTERS / f"P{letter.upper()}BLAS3TST.dat").read_text())
            self.assertIn("Error-exit tests completed", report)
            self.assertNotIn("ERROR", report)
            # The grids have 4, 2, 2 and 4 ranks. The error-exit tests are forwarded.
            for family, count in passed.items():
                handled = [handled for handled, _ in counts(report, family)]
                self.assertEqual(handled, [count // 2, count // 2, count, count], family)

    def test_with_any_blocks_offsets_and_sources(self):
        count = 20
        for letter, backend in zip("sdcz", 4 * BACKENDS, strict=False):
            lines = (TESTERS / f"P{letter.upper()}BLAS3TST.dat").read_text().splitlines()

            def put(label, values, lines=lines):
                (index,) = (index for index, line in enumerate(lines) if line.rstrip().endswith(label))
                lines[index] = f"{' '.join(map(str, values))} {label}"

            def draw(label, choices):
                put(f"values of {label}", self.rng.choice(choices, count))

            put("test error exits", "F")
            put("number of process grids (ordered pairs of P & Q)", [2])
            put("values of P", [2, 2])
            put("values of Q", [2, 2])
            put("number of tests problems", [count])
            for label, letters in {
                "DIAG": "N",
                "SIDE": "LR",
                "UPLO": "LU",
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
            others = rf"^(P.(?!{'|'.join(FAMILIES[letter]).upper()})\w+ +)T"
            text = re.sub(others, r"\1F", "\n".join(lines), flags=re.MULTILINE)
            report, passed = self.run_tester(letter, text + "\n", backend=backend)
            self.assertEqual(passed["gemm"], 2 * count)
            for family, calls in passed.items():
                self.assertEqual(counts(report, family), [(calls, 0)] * 4, family)


class Programs(Preloaded):
    def test_one_that_loads_scalapack_for_itself(self):
        self.compile("-shared", "-fPIC")
        program = [sys.executable, "-c", "import ctypes; ctypes.CDLL('./program').main(0, None)"]
        self.assertEqual(
            [counts(self.launch(4, *program, least=least))[0] for least in ("0", None)], [(5, 0), (0, 5)]
        )

    def test_grids_of_any_order_on_some_ranks_and_with_reused_numbers(self):
        self.compile()
        handled, forwarded = [(calls, 0) for calls in (5, 6, 6, 6)], [(0, calls) for calls in (5, 6, 6, 6)]
        self.assertEqual(counts(self.launch(4, "./program", "grids", backend=BACKENDS[-1])), handled)
        self.assertEqual(counts(self.launch(4, "./program", "grids", least=None)), forwarded)
        # However small a reproducible product is, ScaLAPACK cannot do it.
        self.assertEqual(
            counts(self.launch(4, "./program", "grids", least=None, gemm="reproducible=true")), handled
        )

    def test_a_wrong_setting_is_reported_once(self):
        self.compile()
        report = self.launch(4, "./program", "grids", backend="cpu; bakend=cpu", status=1)
        self.assertEqual(report.count("rankweave: RANKWEAVE_RUNTIME"), 1, report)

    def test_copies_between_any_grids_and_transposes(self):
        self.compile()
        for backend in BACKENDS:
            report = self.launch(4, "./program", "copies", backend=backend)
            self.assertEqual([counts(report, "gemr2d"), counts(report, "tran")], [[(30, 0)] * 4] * 2)
            self.assertRegex(report, r"p\?gemr2d seconds: \d+\.\d*[1-9]\d* handled, 0.000000 forwarded")
        self.assertEqual(counts(self.launch(4, "./program", "copies", least="1e30"), "gemr2d"), [(0, 30)] * 4)

    def test_copies_and_transposes_of_the_other_types_equal_scalapacks(self):
        def results(backend, is_handled):
            report = self.launch(
                4, "./program", "other-types", backend=backend, least="0" if is_handled else "1e30"
            )
            for family, calls in {"gemr2d": 8, "tran": 1, "tranu": 2, "tranc": 2}.items():
                self.assertEqual(
                    counts(report, family), [(calls, 0) if is_handled else (0, calls)] * 4, family
                )
            return np.concatenate([np.loadtxt(self.folder / f"results.{rank}") for rank in range(4)])

        self.compile()
        expected = results(BACKENDS[0], is_handled=False)
        for backend in BACKENDS:
            self.assert_same(results(backend, is_handled=True), expected)

    def test_a_result_that_overlaps_an_operand_is_forwarded(self):
        self.compile()
        self.assertEqual(counts(self.launch(4, "./program", "overlaps")), [(1, 1)] * 4)

    def test_hundreds_of_grids_keep_few_threads_and_descriptors(self):
        self.compile()
        report = self.launch(
            5, "sh", "-c", "ulimit -n 128; exec ./program many-grids", backend="cpu; threads=2"
        )
        self.assertEqual([forwarded for _, forwarded in counts(report)], [0] * 5)
        kept = re.findall(r"^threads (\d+) descriptors (\d+)$", report, re.MULTILINE)
        self.assertEqual(
            [int(threads) < 30 and int(files) < 50 for threads, files in kept], [True] * 5, report
        )

    @unittest.skipUnless(MPICH, "ScaLAPACK for MPICH is not installed")
    def test_under_another_mpi_it_says_so_and_forwards(self):
        """A program in Fortran gets its MPI only through another library, as the second one here does."""
        (self.folder / "main.c").write_text(
            "int run(int, char**);\nint main(int n, char** all) { return run(n, all); }"
        )
        mpich = ["mpicc.mpich", HERE / "scalapack.c", MPICH]
        call(*mpich, "-o", "direct", cwd=self.folder)
        call(*mpich, "-Dmain=run", "-shared", "-fPIC", "-o", "library.so", cwd=self.folder)
        call("cc", "main.c", "./library.so", "-o", "indirect", cwd=self.folder)
        for program in ["./direct", "./indirect"]:
            settings = [
                f"LD_PRELOAD={DROP_IN}",
                "RANKWEAVE_SCALAPACK_STATS=1",
                "RANKWEAVE_SCALAPACK_MIN_FLOPS=0",
            ]
            report = call(
                "timeout", 100, "mpirun.mpich", "-n", 2, "env", *settings, program, "large", cwd=self.folder
            )
            self.assertEqual(report.count("so all calls go to ScaLAPACK"), 1, report)
            self.assertEqual(counts(report), [(0, 1)] * 2)


@unittest.skipUnless(TESTERS, "scalapack-mpi-test is not installed")
class Linked(Installed):
    def test_ahead_of_scalapack_it_takes_a_call_that_gains(self):
        drop_in = [*self.flags("--libs-only-L"), "-lrankweave_scalapack", "-lscalapack-openmpi"]
        self.compile("mpicc", HERE / "scalapack.c", *drop_in)
        report = self.launch(2, "./program", "large", RANKWEAVE_SCALAPACK_STATS="1")
        self.assertEqual(counts(report), [(1, 0)] * 2)
