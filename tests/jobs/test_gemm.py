"""The gemm step, against numpy."""

import json

import h5py
import numpy as np
from harness import BACKENDS, CORPUS, ROOT, JobTest, gemm, needs_corpus, setups, source

OPS = {"N": lambda x: x, "T": lambda x: x.T, "C": lambda x: x.conj().T}


class Gemm(JobTest):
    @needs_corpus
    def test_files_from_matlab_and_pyscf(self):
        matlab, pyscf = CORPUS / "matlab_partial.mat", CORPUS / "h5py_pyscf_water.chk"
        orbitals = source("/scf/mo_coeff", pyscf)
        self.write_job(
            gemm(source("/var1", matlab), source("/var2", matlab)),
            gemm(orbitals, orbitals, "/gram", transa="T"),
        )
        with h5py.File(matlab) as one, h5py.File(pyscf) as other:
            product, a = one["var1"][()].T @ one["var2"][()].T, other["scf/mo_coeff"][()]
        for ranks, setup in [(1, []), (6, []), *((4, setup) for setup in setups())]:
            with self.subTest(ranks=ranks, setup=setup):
                found = self.run_job(*setup, ranks=ranks)
                self.assert_close(found["C"], product, "f8")
                self.assert_close(found["gram"], a.T @ a, "f8")

    def test_every_type_and_op_in_small_slabs(self):
        steps, expected = [], {}
        for index, (transa, transb) in enumerate((x, y) for x in OPS for y in OPS):
            dtype = ["f4", "f8", "c8", "c16"][index % 4]
            m, n, k = self.rng.integers(1, 50, 3)
            a, b, c = (self.random(shape, dtype) for shape in [(m, k), (k, n), (m, n)])
            self.store(**{f"a{index}": OPS[transa](a), f"b{index}": OPS[transb](b), f"c{index}": c})
            alpha = [0.5, -2 if "c" in dtype else 0]
            more = {
                "block": [int(x) for x in self.rng.integers(1, 9, 2)],
                "grid": [[1, 4], [2, 2], [4, 1]][index % 3],
            }
            operands = (source(f"a{index}"), source(f"b{index}"))
            steps += [
                gemm(
                    *operands,
                    f"r{index}",
                    c=source(f"c{index}"),
                    alpha=alpha,
                    beta=3,
                    transa=transa,
                    transb=transb,
                    **more,
                )
            ]
            expected[f"r{index}"] = (complex(*alpha) * (a.astype("c16") @ b) + 3 * c, dtype)
        self.write_job(*steps)
        for setup in setups():
            with self.subTest(setup=setup):
                found = self.run_job(*setup, "--set", "runtime.cut_at=600", ranks=4)
                for name, (value, dtype) in expected.items():
                    self.assert_close(found[name], value, dtype)

    def test_a_gram_matrix_is_multiplied_for_one_triangle(self):
        a, z = self.random((900, 1100), "f8"), self.random((1000, 700), "c16")
        self.store(a=a, z=z)
        self.write_job(
            gemm(source("a"), source("a"), "symmetric", transa="T", method="native"),
            gemm(source("z"), source("z"), "hermitian", transb="C", alpha=2, method="native"),
            gemm(source("z"), source("z"), "neither", transb="C", alpha=[0, 1], method="native"),
        )
        for backend in BACKENDS:
            found = self.run_job("--set", f"runtime.backend={backend}", ranks=2)
            self.assert_close(found["symmetric"], a.T @ a, "f8")
            self.assert_close(found["hermitian"], 2 * z @ z.conj().T, "c16")
            self.assert_close(found["neither"], 1j * z @ z.conj().T, "c16")
            # On a GPU, products of this size are too short to gain.
            if backend == "cpu":
                steps = json.loads(
                    self.command("run", "job.toml", "--json", "--set", "runtime.backend=cpu").stdout
                )["steps"]
                self.assertEqual([step["one_triangle"] for step in steps], [True, True, False])
                self.assert_same(found["hermitian"], found["hermitian"].conj().T)

    def test_results_chain_across_layouts_and_types(self):
        a, b = self.random((31, 20), "f4"), self.random((20, 31), "c16")
        self.store(a=a, b=b)
        first, second = {"result": "/first"}, {"result": "deep/er/second"}
        self.write_job(
            gemm(source("a"), source("a"), "/first", transb="T", block=[3, 5]),
            gemm(source("b"), first, "/deep/er/second", grid=[3, 2]),
            gemm(second, second, "/third", transa="C", c=first, beta=-1, grid=[1, 6], block=[2, 2]),
            gemm(first, first, "/fourth", c=first, beta=1, block=[3, 5]),
        )
        found = self.run_job(ranks=6)
        one, two = found["first"].astype("f8"), found["deep/er/second"]
        self.assert_close(found["first"], a.astype("f8") @ a.T, "f4")
        self.assert_close(two, b @ one, "c16")
        self.assert_close(found["third"], two.conj().T @ two - one, "c16")
        self.assert_close(found["fourth"], one @ one + one, "f4")

    def test_the_default_type_is_the_widest_input(self):
        cases = [
            ("f2", "f2", "f4"),
            ("i2", "f4", "f8"),
            ("f4", "c8", "c8"),
            ("f8", "c8", "c16"),
            ("?", "u1", "f8"),
        ]
        self.store(**{dtype: np.ones((2, 2), dtype) for dtype in {*sum(cases, ())}})
        self.write_job(
            *(gemm(source(a), source(b), a + b) for a, b, _ in cases),
            gemm(source("f4"), source("f4"), "turned", alpha=[0, 1]),
            gemm(source("f8"), source("i2"), "narrowed", dtype="f32"),
        )
        found = self.run_job(ranks=2)
        for a, b, dtype in cases:
            self.assert_same(found[a + b], np.full((2, 2), 2, dtype))
        self.assert_same(found["turned"], np.full((2, 2), 2j, "c8"))
        self.assert_same(found["narrowed"], np.full((2, 2), 2, "f4"))

    def test_empty_sizes_vectors_and_hidden_nan(self):
        a, c, nan = self.random((5, 5), "f8"), self.random((5, 5), "f8"), np.full((5, 5), np.nan)
        self.store(a=a, c=c, nan=nan, x=a[0], none=np.zeros((5, 0)))
        self.write_job(
            gemm(source("none"), source("none"), "k0", transb="T", c=source("c"), beta=2),
            gemm(source("none"), source("a"), "m0", transa="T"),
            gemm(source("a"), source("none"), "n0"),
            gemm(source("a"), source("x"), "ax"),
            gemm(source("a"), source("a"), "beta0", c=source("nan")),
            gemm(source("nan"), source("a"), "alpha0", alpha=0, c=source("c"), beta=2),
            gemm(source("nan"), source("a"), "unchecked", verify=False),
        )
        found = self.run_job(ranks=6)
        self.assert_same(found["k0"], 2 * c)
        self.assert_same(found["alpha0"], 2 * c)
        self.assertEqual([found["m0"].shape, found["n0"].shape], [(0, 5), (5, 0)])
        self.assert_close(found["ax"], a @ a[:1].T, "f8")
        self.assert_close(found["beta0"], a @ a, "f8")
        self.assertTrue(np.isnan(found["unchecked"]).all())

    def test_a_random_matrix_is_the_same_on_any_ranks(self):
        self.store(eye=np.eye(60))
        random = {"random": [70, 60], "seed": 5}
        self.write_job(
            gemm(random, source("eye"), block=[4, 7]), gemm({**random, "seed": 6}, source("eye"), "other")
        )
        alone, together = self.run_job(ranks=None), self.run_job(ranks=6)
        self.assert_same(together["C"], alone["C"])
        self.assertEqual(len(np.unique([alone["C"], alone["other"]])), 2 * 70 * 60)
        self.assertTrue(abs(alone["C"].mean()) < 0.05 and 0.99 < abs(alone["C"]).max() <= 1)

    def random_operand(self, shape, seed, dtype):
        """What a job means by that random matrix."""
        self.store(**{f"eye{seed}": np.eye(shape[1], dtype=dtype)})
        self.write_job(gemm({"random": shape, "seed": seed}, source(f"eye{seed}")))
        return self.run_job(ranks=None)["C"].astype("f8")

    def test_the_job_with_16_small_tiles(self):
        a, b = (self.random_operand([56, 56], seed, "f4") for seed in (1, 2))
        for setup in [setup for setup in setups() if "runtime.pretend_nodes=2" not in setup]:
            with self.subTest(setup=setup):
                self.assert_close(
                    self.run_job(*setup, ranks=16, job=ROOT / "jobs/tiles_4x4.toml")["C"], a @ b, "f4"
                )

    def test_the_job_of_make_run(self):
        a, b = self.random_operand([2048, 1536], 1, "f8"), self.random_operand([1536, 1024], 2, "f8")
        for setup in setups():
            with self.subTest(setup=setup):
                found = self.run_job(*setup, ranks=4, job=ROOT / "jobs/summa_2x2.toml")
                self.assert_close(found["C"][:, ::16], a @ b[:, ::16], "f8")
                destination = np.repeat(np.tile(range(4), 4), found["moved_counts"].ravel())
                self.assert_same(found["moved"], found["C"][np.argsort(destination, kind="stable")])
