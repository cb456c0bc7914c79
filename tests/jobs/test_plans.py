"""Plans in jobs, against numpy, and the `plan` command."""

import json

import h5py
import numpy as np
from harness import BACKENDS, CORPUS, ROOT, JobTest, alltoallv, needs_corpus, setups, source

SHIPPED = ROOT / "configs/plans"
RING = SHIPPED / "ring_allreduce_4.json"
PLANS = CORPUS.parent / "plans"


def collective(plan, send, result="/out", **more):
    return {"op": "collective", "plan": plan, "send": send, "result": result, **more}


def by_definition(name, rows):
    ranks, total = len(rows), rows.sum(axis=0, dtype=rows.dtype)
    if name == "alltoall":
        return rows.reshape(ranks, ranks, -1).swapaxes(0, 1).reshape(rows.shape)
    if name == "reducescatter":
        return total.reshape(ranks, -1)
    return {
        "allreduce": np.tile(total, (ranks, 1)),
        "allgather": np.tile(rows.ravel(), (ranks, 1)),
        "sendrecv": np.roll(rows, 1, axis=0),
    }[name]


def moved(rows, counts):
    owners = np.repeat(np.tile(np.arange(len(counts)), len(counts)), np.ravel(counts))
    return rows[np.argsort(owners, kind="stable")]


class Steps(JobTest):
    def test_the_shipped_job(self):
        for setup in setups():
            with self.subTest(setup):
                found = self.run_job(*setup, ranks=4, job=ROOT / "jobs/plans_4.toml")
                self.assertEqual(found["halo_counts"][1].tolist(), [50, 0, 200, 0])
                self.assert_same(found["halo"], moved(found["moved"], found["halo_counts"]))
                self.assert_same(found["sum"], np.tile(found["sum"][0], (4, 1)))

    def test_sums_of_every_type_and_what_the_report_says(self):
        whole = self.rng.integers(-120, 120, (4, 1003))
        arrays = {
            kind: whole.astype(kind) for kind in ["i1", "u1", ">i2", "u4", "i8", "f2", "f4", ">f8", "c8"]
        }
        rounded = {f"r{kind}": self.random((4, 5001), kind) for kind in ["f2", "f4", "c16"]}
        rounded |= {"tiny": 1e-300 * self.random((4, 99), "f8"), "zeros": np.zeros((4, 9))}
        wild = np.array([[np.nan, np.inf, 1]] * 4)
        self.store(**arrays, **rounded, wild=wild, empty=np.zeros((4, 0)), flat=np.arange(4))
        names = [*arrays, *rounded, "wild", "empty", "flat"]
        exchange = alltoallv(source("flat"), destination=[3, 2, 1, 0])
        self.write_job(*(collective(RING, source(name), name) for name in names), exchange)
        found = self.run_job(ranks=4)
        for name, rows in arrays.items():
            self.assert_same(
                found[name], by_definition("allreduce", rows.astype(rows.dtype.name)).astype(rows.dtype)
            )
        for name, rows in rounded.items():
            self.assert_close(found[name], np.tile(rows.sum(axis=0, dtype="c16"), (4, 1)), rows.dtype)
        np.testing.assert_array_equal(found["wild"], 4 * wild)
        self.assertEqual((found["empty"].shape, found["flat"].tolist()), ((4, 0), [6] * 4))
        with h5py.File(self.folder / "out.h5") as file:
            self.assertEqual([file[name].attrs["plan"] for name in ("f4", "moved")], ["ring", "direct"])
            self.assertEqual(["residual" in file[name].attrs for name in ("rf2", "wild")], [True, False])

    def test_each_new_plan_moves_rows_by_destination(self):
        rows, owners = self.random((500, 3), "f4"), self.rng.choice(5, 500, p=[0.7, 0.2, 0, 0.09, 0.01])
        self.store(rows=rows, owners=owners)
        algorithms = [
            ["direct"],
            ["pairwise"],
            ["bruck"],
            ["two-level"],
            ["two-level", "--ranks-per-node", "2"],
        ]
        steps = []
        for index, algorithm in enumerate(algorithms):
            self.command("plan", "new", *algorithm, "--ranks", "5", "--output", f"{index}.json")
            steps.append(
                alltoallv(source("rows"), str(index), destination=source("owners"), plan=f"{index}.json")
            )
        self.write_job(*steps)
        for setup in setups():
            with self.subTest(setup):
                found = self.run_job(*setup, ranks=5)
                for index in range(len(algorithms)):
                    self.assert_same(found[str(index)], rows[np.argsort(owners, kind="stable")])
        self.assertIn("plan bruck-5", self.command("run", "job.toml", ranks=5).stdout)

    @needs_corpus
    def test_public_plans(self):
        lines = [line.split("\t") for line in (PLANS / "MANIFEST.tsv").read_text().splitlines()]
        entries = [
            (PLANS / path, name)
            for path, name, ranks, _, _, verdict, *_ in lines
            if (ranks, verdict) == ("4", "run")
        ]
        rows, counts = (
            self.rng.integers(-99, 99, (4, 4 * 263)).astype("f4"),
            [[0, 3, 0, 0], [0] * 4, [1, 0, 0, 0], [0] * 4],
        )
        self.store(rows=rows)
        steps = [collective(path, source("rows"), path.stem) for path, _ in entries]
        exchanges = [path for path, name in entries if name.startswith("alltoall")]
        steps += [alltoallv(source("rows"), f"v/{path.stem}", counts=counts, plan=path) for path in exchanges]
        self.write_job(*steps)
        for backend in BACKENDS:
            found = self.run_job("--set", f"runtime.backend={backend}", ranks=4)
            for path, name in entries:
                self.assert_same(found[path.stem], by_definition(name.replace("alltoallv", "alltoall"), rows))
            for path in exchanges:
                self.assert_same(found[f"v/{path.stem}"], moved(rows, counts))

    def test_a_plan_that_does_not_fit_is_refused_before_any_step(self):
        self.store(rows=np.ones((4, 6)), three=np.ones((3, 6)), text=np.full((4, 6), b"abc"))
        racy = json.loads(RING.read_text())
        ops = racy["gpus"][2]["threadblocks"][0]["ops"]
        ops.insert(0, next(op for op in ops if op["name"] == "re"))
        (self.folder / "racy.json").write_text(json.dumps(racy))
        (self.folder / "ranged.json").write_text(
            json.dumps(json.loads(RING.read_text()) | {"max_message_size": 40})
        )
        rows, halo, ones = source("rows"), SHIPPED / "halo_4.json", np.eye(4, dtype=int).tolist()
        for step, words in [
            (collective("none.json", rows), ["line 12", "none.json", "cannot read"]),
            (collective("racy.json", rows), ["racy.json", "rank 2, block 0, op 0 (re)", "never written"]),
            (collective("ranged.json", rows), ["48 bytes", "max_message_size of 40"]),
            (collective(RING, source("three")), ["3 rows", "4 ranks"]),
            (collective(RING, source("text")), ["adds", "3-byte elements"]),
            (collective(SHIPPED / "bruck.json", rows), ["4 equal shares", "6 elements"]),
            (alltoallv(rows, plan=RING, counts=ones), ["needs an alltoall plan"]),
            (alltoallv(rows, plan=SHIPPED / "bruck.json"), ["`counts` and `destination`"]),
            (alltoallv(rows, plan=halo, bind={"LEFT": 1}), ["${RIGHT}", "not bound"]),
            (alltoallv(rows, plan=halo, bind={"LEFT": 1, "RIGHT": 0}, counts=ones), ["rank 0", "states"]),
        ]:
            with self.subTest(words):
                self.write_job(collective(RING, rows, "/first"), step)
                self.assertNotIn("step 1", self.assert_refused(["step 2", *words], ranks=4).stdout)
        self.write_job(collective("ranged.json", {"random": [4, 1]}))
        self.assert_refused(["is for 4 ranks, not for 2"])
        self.assert_refused(["ranged.json", "--force"], "--output", "ranged.json", ranks=4)


class Command(JobTest):
    def test_check_needs_no_ranks_and_says_why_not(self):
        self.assertIn("allreduce on 4 ranks", self.command("plan", "check", RING).stdout)
        (self.folder / "bad.json").write_text(RING.read_text().replace('"name": "re"', '"name": "copy"', 1))
        for ranks in (None, 2):
            done = self.command("plan", "check", "bad.json", status=2, ranks=ranks)
            self.assertEqual((done.stdout, done.stderr.count("does not compute its allreduce")), ("", 1))
        (self.folder / "own.json").write_text(RING.read_text().replace('"allreduce"', '"mine"'))
        self.assertIn(
            "rank 3 input 0..1048576 -> rank 0 output 0..1048576",
            self.command("plan", "check", "own.json").stdout,
        )

    def test_show(self):
        done = self.command("plan", "show", SHIPPED / "bruck.json", "--counts", "[[1, 2], [0, 3]]", "--json")
        one = json.loads(done.stdout)["summaries"][1]
        self.assertEqual(
            [one[key] for key in ("total_send", "total_recv", "largest_chunk", "phases")], [3, 5, 3, 1]
        )
        self.assertEqual([pair["recv_offset"] for pair in one["pairs"]], [0, 2])
        text = self.command(
            "plan", "show", SHIPPED / "halo_4.json", "--bind", "LEFT=5", "--bind", "RIGHT=7"
        ).stdout
        self.assertIn("0 3 5 7 5 0", " ".join(text.split()))
        self.assertIn("${LEFT}", self.command("plan", "show", SHIPPED / "halo_4.json", status=2).stderr)

    def test_new_suits_any_number_of_ranks_and_replaces_no_file(self):
        self.command("plan", "new", "bruck", "--ranks", "5000", "-o", "big.json")
        self.assertIn("phases: 13", self.command("plan", "show", "big.json").stdout)
        self.command("plan", "new", "direct", "-o", "big.json", status=2)
        self.assertEqual(json.loads((self.folder / "big.json").read_text())["algorithm"], "bruck")
        for wrong in (["ring"], ["direct", "--ranks", "0"], ["bruck", "--ranks-per-node", "2"]):
            self.command("plan", "new", *wrong, status=2)

    def test_the_benchmarks_run(self):
        lines = self.command(
            "bench", "plan", "--ranks", "8", "--builtin-ranks", "64", "--json"
        ).stdout.splitlines()
        self.assertTrue(len(lines) == 8 and all(json.loads(line)["seconds"] > 0 for line in lines))
        arguments = ["--plan", SHIPPED / "bruck.json", "--size", "4KiB", "--repeats", "1", "--json"]
        line = json.loads(self.command("bench", "alltoallv", *arguments, ranks=4).stdout)
        self.assertEqual((line["wrong"], "no-plan" in line["baselines"]), (0, True))
