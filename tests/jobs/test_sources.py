"""Parts of datasets and results, matrices that need no file, sums, and what goes to the output."""

import h5py
import numpy as np
from harness import JobTest, add, alltoallv, gemm, setups, source


def random_slice(rng, dims):
    """Text for `slice` that indexes some of these axes."""

    def bound(size):
        return "" if rng.random() < 0.6 else str(rng.integers(-size - 2, size + 3))

    entries = [
        str(rng.integers(-size, size))
        if rng.random() < 0.3
        else f"{bound(size)}:{bound(size)}:{rng.choice(['', '1', '2', '3', '7'])}"
        for size in dims
    ]
    first, last = sorted(rng.integers(0, len(dims) + 1, 2))
    if rng.random() < 0.3:
        entries[first:last] = ["..."]
    if rng.random() < 0.1:
        entries.insert(first, "None")
    return ", ".join(entries)


def random_part(rng, array):
    """The keys for a random part of an array, and what numpy makes of them."""
    keys = {"slice": random_slice(rng, array.shape)}
    part = np.asarray(eval(f"array[{keys['slice']}]", {"array": array}), array.dtype)
    if part.ndim not in (1, 2) or rng.random() < 0.3:
        rows = int(rng.choice([rows for rows in range(1, part.size + 2) if part.size % rows == 0]))
        keys["shape"] = [rows, part.size // rows] if rng.random() < 0.8 else [part.size]
        part = part.reshape(keys["shape"])
    return keys, part


class Parts(JobTest):
    def assert_taken(self, first_steps, cases, *arguments):
        """Each source gives its array: moved, added, and as the block-cyclic C of a product."""
        steps, expected = list(first_steps), {}
        for index, (where, array) in enumerate(cases):
            name, matrix = f"r{index}", array if array.ndim == 2 else array[:, None]
            if index % 3 == 0:
                steps.append(alltoallv(where, name, destination=[1] * len(array)))
                expected[name] = array
            elif index % 3 == 1:
                steps.append(add(where, result=name, transa="T"))
                expected[name] = matrix.T.astype("f8")
            else:
                a, b = {"random": [matrix.shape[0], 0]}, {"random": [0, matrix.shape[1]]}
                block = self.rng.integers(1, 5, 2).tolist()
                steps.append(gemm(a, b, name, c=where, beta=1, grid=[2, 2], block=block))
                expected[name] = matrix.astype("f8")
        self.write_job(*steps)
        found = self.run_job(*arguments, ranks=4)
        for (name, array), (where, _) in zip(expected.items(), cases):
            with self.subTest(source=where):
                self.assert_same(found[name], array)

    def test_large_contiguous_datasets_are_read_where_they_lie(self):
        a = self.rng.integers(-9, 9, (9, 1100)).astype("f8")
        with h5py.File(self.folder / "other.h5", "w") as file:
            file["far"] = a + 1
        with h5py.File(self.folder / "in.h5", "w", userblock_size=1024) as file:
            file["plain"], file["swapped"], file["link"] = (
                a,
                a.astype(">f8"),
                h5py.ExternalLink("other.h5", "far"),
            )
            file.create_dataset("unwritten", a.shape, "f8", fillvalue=3)
        expected = {"plain": a, "swapped": a, "link": a + 1, "unwritten": 0 * a + 3}
        for grid in [[1, 1], [2, 2]]:
            self.write_job(*(gemm({"identity": 9}, source(name), f"/{name}", grid=grid) for name in expected))
            found = self.run_job("--set", "runtime.cut_at=5000", ranks=grid[0] * grid[1])
            for name, values in expected.items():
                self.assert_same(found[name], values)

    def test_random_parts_of_datasets_agree_with_numpy(self):
        for limit in ["64", "900", "1000000"]:
            cases = []
            with h5py.File(self.folder / "in.h5", "w") as file:
                for index in range(45):
                    dims = self.rng.integers(1, 14, self.rng.integers(1, 5))
                    array = self.rng.integers(-999, 999, dims).astype(self.rng.choice(["i2", "f8", ">i4"]))
                    chunked = {"chunks": tuple(self.rng.integers(1, dims + 1)), "compression": "gzip"}
                    file.create_dataset(f"d{index}", data=array, **(chunked if index % 2 else {}))
                    if index % 5 == 0:
                        file.move(f"d{index}", f"part{index}")
                        layout = h5py.VirtualLayout((2, *array.shape), array.dtype)
                        layout[0] = layout[1] = h5py.VirtualSource(".", f"part{index}", array.shape)
                        file.create_virtual_dataset(f"d{index}", layout)
                        array = np.array([array, array], array.dtype)
                    order = self.rng.choice(["row-major", "column-major"])
                    keys, part = random_part(self.rng, array if order == "row-major" else array.T)
                    cases.append((source(f"d{index}", order=str(order), **keys), part))
            self.assert_taken([], cases, "--set", f"runtime.cut_at={limit}")

    def test_random_parts_of_results_agree_with_numpy(self):
        a, v = self.random((23, 18), "f8"), self.rng.integers(0, 99, 30)
        self.store(a=a, v=v)
        first_steps = [
            gemm(source("a"), {"identity": 18}, "/a", grid=[2, 2], block=[3, 2], save=False),
            alltoallv(source("v"), "/v", destination=[2] * 30),
        ]
        for setup in setups():
            parts = [
                (name, *random_part(self.rng, array)) for name, array in [("a", a), ("a", a), ("v", v)] * 8
            ]
            cases = [({"result": name, **keys}, part) for name, keys, part in parts]
            cases = [cases[index] for index in self.rng.permutation(len(cases))]
            self.assert_taken(first_steps, cases, *setup, "--set", "runtime.cut_at=200")

    def test_a_slice_reads_only_its_chunks(self):
        frame = self.random((4, 4), "f8")
        with h5py.File(self.folder / "in.h5", "w") as file:
            frames = file.create_dataset("frames", (3, 4, 4), "f8", chunks=(1, 4, 4), compression="gzip")
            frames[1] = frame
            for damaged in (0, 2):
                frames.id.write_direct_chunk((damaged, 0, 0), b"no gzip")
        self.write_job(add(source("frames", slice="1")))
        self.assert_same(self.run_job(ranks=2)["sum"], frame)

    def test_a_wrong_source_is_one_message(self):
        self.store(cube=np.zeros((2, 3, 4)), square=np.eye(2))
        for words, where in [
            (["/cube", "3 dimensions", "`slice`"], source("cube")),
            (["`slice` indexes 4"], source("cube", slice="0,0,0,0")),
            (["cannot take -4 on axis 1"], source("cube", slice=":,-4")),
            (["line 7", "must be positive"], source("cube", slice="0,::-1")),
            (["line 7", '"1.5"'], source("cube", slice="1.5")),
            (["only once"], source("cube", slice="...,0,...")),
            (["[3, 4] after its `slice`", "[5, 2]"], source("cube", slice="0", shape=[5, 2])),
            (["only for a dataset or a result"], {"identity": 3, "slice": "0"}),
            (["too large"], {"identity": 2**40}),
            (["`diagonal`", "2x2"], {"diagonal": source("square")}),
        ]:
            with self.subTest(words=words):
                self.write_job(add(where))
                self.assert_refused(words, ranks=None)


class Sums(JobTest):
    def test_a_density_matrix_from_the_occupied_columns(self):
        c, w = self.random((9, 9), "c16"), self.rng.random(9)
        self.store(c=c, w=w)
        occupied = source("c", slice=":, :4")
        self.write_job(
            gemm(occupied, {"diagonal": source("w", slice=":4")}, "/cw", save=False),
            gemm({"result": "/cw"}, occupied, "/density", transb="C"),
            add({"result": "/density"}, {"identity": 9}, "/hole", alpha=-1),
            add({"diagonal": {"result": "/hole", "slice": "2:3"}}, result="/row"),
        )
        density = c[:, :4] @ np.diag(w[:4]) @ c[:, :4].conj().T
        for setup in setups():
            found = self.run_job(*setup, ranks=3)
            self.assertEqual(set(found), {"density", "hole", "row"})
            self.assert_close(found["hole"], np.eye(9) - density, "c16")
            self.assert_same(found["row"], np.diag(found["hole"][2]))

    def test_every_type_and_transpose(self):
        ops, steps, expected = {"N": lambda x: x, "T": np.transpose, "C": lambda x: x.conj().T}, [], {}
        for kind in ["f4", "f8", "c8", "c16"]:
            for transa, transb in ["NN", "TN", "NC", "CT"]:
                name, beta = kind + transa + transb, 2 - 3j if kind[0] == "c" else -0.3
                a, b = self.random((13, 7), kind), self.random((13, 7), kind)
                self.store(**{f"{name}a": ops[transa](a), f"{name}b": ops[transb](b)})
                more = {"alpha": 1.5, "beta": [beta.real, beta.imag], "transa": transa, "transb": transb}
                steps.append(add(source(f"{name}a"), source(f"{name}b"), name, **more))
                expected[name] = (1.5 * a + beta * b, kind)
        self.write_job(*steps)
        found = self.run_job("--set", "runtime.cut_at=100", ranks=4)
        for name, (array, kind) in expected.items():
            self.assert_close(found[name], array, kind)

    def test_a_term_with_the_factor_0_does_not_count(self):
        self.store(gaps=np.array([[np.nan, 1], [np.inf, 2]]))
        self.write_job(add({"identity": 2}, source("gaps"), beta=0))
        self.assert_same(self.run_job(ranks=2)["sum"], np.eye(2))

    def test_a_wrong_sum_is_one_message(self):
        for words, step in [
            (["op(a) is 2x3", "op(b) is 3x2"], add({"random": [2, 3]}, {"random": [2, 3]}, transb="T")),
            (["`beta`", "needs the key `b`"], add({"identity": 2}, beta=2)),
            (["`alpha` is complex"], add({"identity": 2}, alpha=[0, 1], dtype="f32")),
        ]:
            self.write_job(step)
            self.assert_refused(words)


class Saving(JobTest):
    def test_a_resumed_job_repeats_the_steps_whose_unsaved_results_it_needs(self):
        a, flags = self.rng.integers(-3, 4, (6, 6)).astype("f8"), self.rng.random((6, 6)) < 0.5
        self.store(a=a, flags=flags)
        with h5py.File(self.folder / "in.h5", "a") as file:
            file["a"].attrs["scale_factor"] = 0.5
        self.write_job(
            alltoallv(source("a"), "/a", destination=[0] * 6),
            alltoallv(source("flags"), "/flags", destination=[1] * 6),
            add({"result": "/a"}, {"result": "/flags"}, "/unsaved", save=False),
            add({"result": "/unsaved"}, result="/twice", alpha=2),
            # This overflows in the columns that are not all 0, and so fails its check.
            gemm({"result": "/unsaved"}, {"identity": 6}, "/infinite", alpha=3e38, dtype="f32"),
        )
        for _ in range(2):
            self.command("run", "job.toml", "--resume", ranks=2, status=None)
        done = self.command("run", "job.toml", "--resume", "--set", "step.5.verify=false", ranks=2)
        self.assertIn("resumed after step 2", done.stdout)
        with h5py.File(self.folder / "out.h5") as file:
            self.assertNotIn("unsaved", file)
            self.assert_same(file["twice"][()], a + 2 * flags)
            self.assertEqual(file["a"].attrs["scale_factor"], 0.5)

    def test_a_compressed_output_has_the_same_values_and_attributes(self):
        records, a = (
            np.array([(i, b"x%d" % i) for i in range(9)], ">i2,S5"),
            self.rng.integers(0, 3, (700, 300)),
        )
        self.store(records=records, a=a)
        self.write_job(
            alltoallv(source("records"), "/group/records", destination=[1] * 9),
            add(source("a"), result="/a"),
            add(source("a", slice=":0"), result="/empty"),
        )
        found = self.run_job("--set", "output.compression=gzip", ranks=2)
        for name, array in {"group/records": records, "a": 1.0 * a, "empty": np.zeros((0, 300))}.items():
            self.assert_same(found[name], array)
        with h5py.File(self.folder / "out.h5") as file:
            self.assertEqual((file["a"].compression, file["a"].attrs["op"]), ("gzip", "add"))
            self.assertEqual(file.attrs["rankweave_format"], 1)
        self.assertLess((self.folder / "out.h5").stat().st_size, a.nbytes / 4)

    def test_layouts_with_short_runs_are_read_and_written_in_bands(self):
        cases = [((70, 90), [1, 4], [1, 1]), ((9000, 1), [4, 1], [2, 1]), ((1, 9001), [1, 4], [1, 1])]
        arrays = {f"r{index}": self.random(shape, "f8") for index, (shape, _, _) in enumerate(cases)}
        self.store(**arrays)
        self.write_job(
            *(
                gemm(
                    {"random": [m, 0]},
                    {"random": [0, n]},
                    name,
                    c=source(name),
                    beta=1,
                    grid=grid,
                    block=block,
                )
                for name, ((m, n), grid, block) in zip(arrays, cases)
            )
        )
        for limit in (3000, 10**6):
            found = self.run_job("--set", f"runtime.cut_at={limit}", ranks=4)
            for name, array in arrays.items():
                self.assert_same(found[name], array)
