"""The alltoallv step, against a stable sort."""

import re

import h5py
import numpy as np
from harness import JobTest, alltoallv, gemm, setups, source


def counts_of(destination, ranks):
    return np.array([np.bincount(block, minlength=ranks) for block in np.array_split(destination, ranks)])


class AllToAllV(JobTest):
    def assert_moved(self, found, name, rows, destination, counts):
        self.assert_same(found[name], rows[np.argsort(destination, kind="stable")])
        self.assert_same(found[name + "_counts"], np.array(counts, "i8"))

    def test_counts_and_destinations_on_every_route(self):
        # The ranks start with 3000, 4000, 0 and 2000 rows, and end with as many.
        counts = [[0, 2000, 0, 1000], [2999, 1, 0, 1000], [0, 0, 0, 0], [1, 1999, 0, 0]]
        by_counts, owner = np.repeat(np.tile(range(4), 4), np.ravel(counts)), self.rng.integers(0, 4, 9001)
        wide, short = self.random((9000, 7), "f8"), self.rng.integers(0, 60000, 9001).astype("u2")
        self.store(wide=wide, short=short, owner=owner.astype("u1"), counts=np.array(counts, "i4"))
        self.write_job(
            alltoallv(source("wide"), "inline", counts=counts),
            alltoallv(source("wide"), "stored", counts=source("counts")),
            alltoallv(source("short"), "routed", destination=source("owner")),
        )
        for setup in setups():
            with self.subTest(setup=setup):
                found = self.run_job(*setup, "--set", "runtime.cut_at=20000", ranks=4)
                self.assert_moved(found, "inline", wide, by_counts, counts)
                self.assert_moved(found, "stored", wide, by_counts, counts)
                self.assert_moved(found, "routed", short, owner, counts_of(owner, 4))

    def test_the_element_type_is_kept(self):
        values, owner = self.rng.integers(0, 100, (11, 3)), self.rng.integers(0, 3, 11)
        kinds = ["i1", ">i4", "u8", "f2", ">f8", "c8", "c16", "?", "S3", "g", [("x", "f4"), ("id", "u1")]]
        arrays = {f"x{index}": values.astype(kind) for index, kind in enumerate(kinds)}
        arrays["huge"] = 2**63 - 1 - values
        self.store(owner=owner, **arrays)
        self.write_job(*(alltoallv(source(name), name, destination=source("owner")) for name in arrays))
        found = self.run_job(ranks=3)
        for name, rows in arrays.items():
            self.assert_moved(found, name, rows, owner, counts_of(owner, 3))

    def test_no_rows_few_rows_and_rows_longer_than_a_slab(self):
        long = self.random((2, 1000), "f4")
        self.store(none=np.zeros((0, 4)), thin=np.zeros((2, 0)), long=long)
        self.write_job(
            alltoallv(source("none"), "none", counts=[[0] * 3] * 3),
            alltoallv(source("thin"), "thin", destination=[2, 0]),
            alltoallv(source("long"), "long", destination=[2, 0]),
        )
        found, owner = self.run_job("--set", "runtime.cut_at=256", ranks=3), np.array([2, 0])
        self.assert_moved(found, "none", np.zeros((0, 4)), [], np.zeros((3, 3)))
        self.assert_moved(found, "thin", np.zeros((2, 0)), owner, counts_of(owner, 3))
        self.assert_moved(found, "long", long, owner, counts_of(owner, 3))

    def test_exchanges_and_products_feed_each_other(self):
        a, owner = self.rng.integers(-5, 5, (40, 6)).astype("i2"), self.rng.integers(0, 4, 40)
        self.store(a=a, owner=owner[:, None].astype("f8"))
        with h5py.File(self.folder / "in.h5", "a") as file:
            file["owner"].attrs["MATLAB_class"] = np.bytes_("double")
        self.write_job(
            alltoallv(source("a"), "rows", destination=source("owner")),
            gemm({"result": "rows"}, source("a"), transb="T", block=[3, 3]),
            alltoallv({"result": "/C"}, counts={"result": "rows_counts"}),
        )
        found, counts = self.run_job(ranks=4), counts_of(owner, 4)
        self.assert_same(found["C"], a[np.argsort(owner, kind="stable")] @ a.T.astype("f8"))
        self.assert_moved(found, "moved", found["C"], np.repeat(np.tile(range(4), 4), counts.ravel()), counts)

    def test_the_memory_that_is_asked_for_is_enough(self):
        self.store(owner=np.arange(1000) % 4)
        for routing in [{"destination": source("owner")}, {"counts": [[250, 0, 0, 0]] * 4}]:
            self.write_job(alltoallv({"random": [1000, 100]}, **routing))
            refusal = self.assert_refused(["is available"], "--set", "runtime.device_memory=500kB", ranks=4)
            needed = re.search(r"(\d+) bytes", refusal.stderr)[1]
            self.run_job("--set", f"runtime.device_memory={needed}", ranks=4)

    def test_wrong_counts_and_destinations_are_refused(self):
        self.store(
            x=np.zeros(4), far=[0, 1, 0, 2], negative=[0, -1, 0, 0], half=[0, 0, 0.5, 0], names=["a", "b"]
        )
        for words, routing in [
            (["adds up to 5", "4 rows"], {"counts": [[1, 2], [0, 2]]}),
            (["3x3", "2 ranks"], {"counts": [[1, 1, 1], [1, 0, 0], [0, 0, 0]]}),
            (["line 9", "square"], {"counts": [[1, 2], [1]]}),
            (["line 9", "-1"], {"counts": [[5, -1], [0, 0]]}),
            (["destination[3] is 2", "0 to 1"], {"destination": source("far")}),
            (["destination[1] is -1"], {"destination": source("negative")}),
            (["destination[2] is 0.5"], {"destination": source("half")}),
            (["3x1", "4 rows"], {"destination": [0, 0, 0]}),
            (["exactly one"], {"destination": [0] * 4, "counts": [[1, 1], [1, 1]]}),
            (["exactly one"], {}),
        ]:
            with self.subTest(words=words):
                self.write_job(alltoallv(source("x"), **routing))
                self.assert_refused(words)
        self.write_job(alltoallv(source("names"), destination=[0, 1]))
        self.assert_refused(["/names", "varying size"])
