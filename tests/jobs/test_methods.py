"""The gemm step's methods and precisions, and products that its check has to accept."""

import json
import math
import os
import subprocess
from fractions import Fraction

import h5py
import numpy as np
from harness import COMMAND, JobTest, gemm, setups, source

exact = np.vectorize(Fraction, otypes=[object])


class Methods(JobTest):
    def attributes(self, name):
        with h5py.File(self.folder / "out.h5") as file:
            return dict(file[name].attrs)

    def assert_within_bound(self, found, a, b):
        unit = Fraction(float(np.finfo(found.dtype).eps)) / 2
        a, b = exact(a.astype("f8")), exact(b.astype("f8"))
        bound = Fraction(max(math.sqrt(len(b)), 4)) * unit * (abs(a) @ abs(b))
        self.assertTrue((abs(exact(found.astype("f8")) - a @ b) <= bound).all())

    def test_the_output_and_the_report_say_what_ran(self):
        a, b = self.random((9, 50), "f8"), self.random((50, 7), "f8")
        self.store(a=a, b=b)
        methods = ["auto", "native", "int8"]
        self.write_job(*(gemm(source("a"), source("b"), method, method=method) for method in methods))
        self.assert_within_bound(self.run_job(ranks=3)["int8"], a, b)
        auto, native, int8 = map(self.attributes, methods)
        self.assertEqual([auto["method"], native["method"], int8["method"]], ["native", "native", "int8"])
        self.assertEqual(native["method_reason"], "it was asked for")
        self.assertIn(f"method: int8, with {int8['moduli']} moduli", self.command("run", "job.toml").stdout)
        steps = json.loads(self.command("run", "job.toml", "--json").stdout)["steps"]
        found = [(step["method"], step["moduli"]) for step in steps]
        self.assertEqual(found, [("native", 0), ("native", 0), ("int8", int8["moduli"])])

    def test_a_reproducible_job_has_the_same_bits_anywhere(self):
        scales = 2.0 ** np.linspace(-100, 100, 40)
        a, b = np.tril(self.random((45, 40), "f8")) * scales, self.random((40, 12), "f8") / scales[:, None]
        self.store(a=a, b=b)
        random = {"random": [130, 70], "seed": 3}
        self.write_job(
            gemm(source("a"), source("b"), "graded", reproducible=True),
            gemm(random, random, "gram", transa="C", dtype="c64", alpha=[0.3, 0.7], reproducible=True),
        )
        alone = self.run_job("--set", "runtime.backend=cpu", ranks=None)
        self.assert_within_bound(alone["graded"], a, b)
        schedules = [["grid=[1,1,4]"], ["block=[3,2]", "panel=7"], ["stationary=A", "transfer=stream"]]
        for setup, keys in zip(setups(), 9 * schedules, strict=False):
            with self.subTest(setup=setup, keys=keys):
                keys = [word for step in (1, 2) for key in keys for word in ("--set", f"step.{step}.{key}")]
                found = self.run_job(*setup, *keys, "--set", "runtime.device_memory=200KiB", ranks=4)
                for name, expected in alone.items():
                    self.assertEqual(found[name].tobytes(), expected.tobytes())

    def test_what_the_engine_cannot_take_is_refused(self):
        scales = 10.0 ** np.linspace(-200, 200, 60)
        self.store(a=self.random((5, 60), "f8") * scales, b=self.random((60, 4), "f8") / scales[:, None])
        for keys, words in [
            ({"method": "int8"}, ["guard fails", "span 2^"]),
            ({"reproducible": True}, ["reproducible", "2^256"]),
            ({"reproducible": True, "method": "native"}, ["cannot be native"]),
            ({"method": "int4"}, ["int8"]),
            ({"tf32": True}, ["TF32", "f64"]),
        ]:
            with self.subTest(keys=keys):
                self.write_job(gemm(source("a"), source("b"), **keys))
                self.assert_refused(words)

    def test_half_precision_rounds_the_operands_once_and_sums_in_f32(self):
        # Rounding this to f32 first would leave a tie, which goes the wrong way.
        a, b = self.random((20, 300), "f8"), self.random((300, 11), "f4")
        a[0], b[0] = [1 + 2.0**-11 + 2.0**-40] + [0] * 299, 1
        self.store(a=a, b=b, stored=b.astype("f2"), c=np.ones((20, 11)), huge=np.full((2, 2), 1e6))

        def to_bf16(values):
            mantissa, exponent = np.frexp(values.astype("f8"))
            return np.ldexp(np.rint(mantissa * 256) / 256, exponent)

        self.write_job(
            gemm(source("a"), source("stored"), "f16", dtype="f16"),
            gemm(source("a"), source("b"), "bf16", dtype="bf16", c=source("c"), beta=0.001, block=[3, 4]),
            gemm({"result": "f16"}, {"random": [11, 5]}, "later", dtype="bf16"),
        )
        for setup in setups():
            with self.subTest(setup=setup):
                found = self.run_job(*setup, ranks=4)
                self.assert_close(found["f16"], a.astype("f2").astype("f8") @ b.astype("f2"), "f4")
                self.assertEqual(found["f16"][0, 0], 1 + 2.0**-10)
                self.assert_close(found["bf16"], to_bf16(a) @ to_bf16(b) + 0.001, "f4")
        self.write_job(gemm(source("huge"), source("huge"), dtype="f16"))
        self.assert_refused(["too large for f16"])


class Check(JobTest):
    def test_a_long_sum_that_cancels(self):
        k = 10**6
        self.store(a=np.full((1, k), 0.1), b=np.where(np.arange(k) < k // 3, 0.7, -0.35)[:, None])
        self.write_job(gemm(source("a"), source("b")))
        right = Fraction(0.1) * (k // 3 * Fraction(0.7) - (k - k // 3) * Fraction(0.35))
        for ranks in (None, 3):
            self.assertLess(abs(self.run_job(ranks=ranks)["C"][0, 0] - float(right)), 1e-6)

    def test_operands_that_span_most_of_the_range(self):
        scales = 10.0 ** np.linspace(-200, 200, 60)
        self.store(a=np.ones((5, 60)) * scales, b=np.ones((60, 4)) / scales[:, None])
        self.write_job(gemm(source("a"), source("b")))
        self.assert_close(self.run_job(ranks=2)["C"], np.full((5, 4), 60.0), "f8")

    def test_a_vector_of_results_takes_little_more_memory_than_the_matrices(self):
        def peak_bytes(m, n):
            self.write_job(gemm({"random": [m, 1]}, {"random": [1, n]}))
            settings = ["--set", "runtime.backend=cpu", "--set", "runtime.threads=16"]
            command = [COMMAND, "run", "job.toml", *settings]
            with subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            self.assertEqual(status, 0)
            return usage.ru_maxrss << 10

        long = 10**7
        for shape in [(long, 1), (1, long)]:
            self.assertLess(peak_bytes(*shape) - peak_bytes(1, 1), 2 * 8 * long + (250 << 20))

    def test_threads_share_a_vector_of_results(self):
        a, b = self.random((40_000, 3), "c16"), self.random((3, 1), "c16")
        self.store(a=a, b=b)
        column, row = (
            gemm(source("a"), source("b")),
            gemm(source("b"), source("a"), "/D", transa="C", transb="T"),
        )
        self.write_job(column, row)
        found = self.run_job("--set", "runtime.threads=3", ranks=None)
        self.assert_close(found["C"], a @ b, "c16")
        self.assert_close(found["D"], b.conj().T @ a.T, "c16")
