import array
import datetime
import mmap

import numpy as np
import rankweave
from common import BFLOAT16, MUTABLE, ROOT, WITH_VIEWS, Test, each


def exchanged(rows, counts, rank):
    """What `rank` gets when each has `rows[source]` and `counts[source]`."""
    return np.concatenate(
        [np.split(own, np.cumsum(each)[:-1])[rank] for own, each in zip(rows, counts, strict=True)]
    )


class OnlyDLPack:
    """An array of a library from before DLPack 1."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, stream=None):
        return self.values.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


class AllToAllv(Test):
    @each()
    def test_rows_of_any_type_arrive(self, case):
        kinds = [
            ("f8", ()),
            ("i4", (3,)),
            (BFLOAT16, (2, 5)),
            ("c8", (1,)),
            ("?", (7,)),
            ("u1", (0,)),
            ("f4", (9000,)),
        ]
        for dtype, row in kinds:
            counts = case.rng.integers(0, 6, (case.size, case.size)) * (case.rng.random((case.size, 1)) < 0.8)
            rows = [case.random((sum(each), *row), dtype) for each in counts]
            received, arrived = case.comm.all_to_allv(case.make(rows[case.rank]), counts[case.rank].tolist())
            case.assert_same(received, exchanged(rows, counts, case.rank))
            self.assertEqual(arrived, counts[:, case.rank].tolist())

    @each(all_routes=False)
    def test_counts_come_back_as_they_were_given(self, case):
        counts = case.rng.integers(0, 4, (case.size, case.size), "i4")
        _, arrived = case.comm.all_to_allv(
            case.make(np.ones(counts[case.rank].sum())), case.make(counts[case.rank])
        )
        case.assert_same(arrived, counts[:, case.rank])

    @each(*WITH_VIEWS)
    def test_views_with_any_strides(self, case):
        counts = np.full((case.size, case.size), 2)
        wholes = [case.random((4 * case.size, 2 * case.size)) for _ in range(case.size)]
        views = [
            lambda x: x[::2],
            lambda x: x[: 2 * case.size, 1:],
            lambda x: x[::2, ::2],
            lambda x: x.T,
            lambda x: x[::2, 0],
        ]
        if case.library.name != "torch":
            views.append(lambda x: x[::-2, ::-1])
        for view in views:
            received, _ = case.comm.all_to_allv(
                view(case.make(wholes[case.rank])), counts[case.rank].tolist()
            )
            case.assert_same(received, exchanged([view(whole) for whole in wholes], counts, case.rank))

    @each("numpy", all_routes=False)
    def test_records_dates_and_other_protocols(self, case):
        counts, numbers = np.ones((case.size, case.size), int), case.random((case.size, case.size), "i8")
        records = np.zeros(numbers.shape, [("Offset", "i8"), ("x", "f4", 3), ("name", "S3")])
        records["Offset"] = numbers
        for rows in (records, numbers.astype("M8[s]"), numbers.astype(">i4"), numbers.astype("U3")):
            case.assert_same(case.comm.all_to_allv(rows[case.rank], counts[0])[0], rows[:, case.rank])
        own = numbers[case.rank]
        for rows in (array.array("q", own), memoryview(own), OnlyDLPack(own)):
            case.assert_same(case.comm.all_to_allv(rows, counts[0])[0], numbers[:, case.rank])
        case.assert_same(
            case.comm.all_to_allv(bytes(own.tolist()), counts[0])[0], numbers[:, case.rank].astype("u1")
        )

    @each("numpy", "buffer")
    def test_by_a_plan(self, case):
        counts = case.rng.integers(0, 6, (case.size, case.size))
        rows = [case.random((sum(each), 3)) for each in counts]
        for plan in (rankweave.Plan.builtin("bruck"), rankweave.Plan.builtin("two-level", ranks_per_node=2)):
            received, _ = case.comm.all_to_allv(case.make(rows[case.rank]), counts[case.rank], plan)
            case.assert_same(received, exchanged(rows, counts, case.rank))

    @each("numpy", "buffer")
    def test_a_mistake_on_one_rank_is_one_error_on_all(self, case):
        rows, ones = case.make(np.zeros((case.size, 2))), [1] * case.size
        mistakes = {
            "not an array": ([1, 2], ones),
            "Python objects": (np.array([None] * case.size), ones),
            "no dimensions": (case.make(np.zeros(())), ones),
            f"there are {case.size} ranks": (rows, [*ones, 0]),
            "the count -1": (rows, [-1, *ones[1:]]),
            "adds up to": (rows, [0, *ones[1:]]),
            "float": (rows, [1.0] * case.size),
            "missing 1 required": (rows,),
            "nowhere.json": (rows, ones, "nowhere.json"),
            "[2] int64": (case.make(np.zeros((case.size, 2), "i8")), ones),
            "[1, 2] float64": (case.make(np.zeros((case.size, 1, 2))), ones),
        }
        for words, wrong in mistakes.items():
            arguments = wrong if case.rank == case.size - 1 else (rows, ones)
            case.assert_refused(words, lambda given=arguments: case.comm.all_to_allv(*given), rankweave.Error)


class Others(Test):
    @each()
    def test_all_reduce(self, case):
        for dtype, op, combine in [
            ("f8", "sum", np.sum),
            ("i4", "product", np.prod),
            ("u1", "max", np.max),
            ("f2", "min", np.min),
            (BFLOAT16, "sum", np.sum),
            ("c8", "sum", np.sum),
        ]:
            values = case.random((case.size, 5, 3), "i8")
            expected, own = combine(values, axis=0).astype(dtype), case.make(values[case.rank].astype(dtype))
            case.assert_same(case.comm.all_reduce(own, op, in_place=False), expected)
            case.assert_same(own, values[case.rank].astype(dtype))
            if case.library.is_mutable:
                self.assertIs(case.comm.all_reduce(own, op=op), own)
                case.assert_same(own, expected)

    @each(*WITH_VIEWS)
    def test_a_view_is_written_in_place_and_nothing_else(self, case):
        values = case.random((case.size, 6, 7), "i8")
        own, expected = case.make(values[case.rank]), values[case.rank].copy()
        case.comm.all_reduce(own[1::2, 2:5].T)
        case.comm.broadcast(own[::2, ::3], root=1)
        case.comm.reduce(own[0, 1:3], root=1, op="max")
        case.comm.all_reduce(own[5, 6, ...])
        expected[1::2, 2:5], expected[::2, ::3] = values.sum(0)[1::2, 2:5], values[1, ::2, ::3]
        expected[5, 6] = values.sum(0)[5, 6]
        if case.rank == 1:
            expected[0, 1:3] = values.max(0)[0, 1:3]
        case.assert_same(own, expected)

    @each("numpy", all_routes=False)
    def test_numbers(self, case):
        self.assertEqual(case.comm.all_reduce(case.rank + 1), case.size * (case.size + 1) // 2)
        self.assertEqual(
            repr(case.comm.all_reduce(np.float32(case.rank), "max")), repr(np.float32(case.size - 1))
        )
        self.assertEqual(case.comm.broadcast(case.rank + 1j, root=1), 1 + 1j)
        self.assertEqual(case.comm.all_gather(case.rank).tolist(), list(range(case.size)))

    @each()
    def test_broadcast_gather_and_scatter(self, case):
        pieces = [case.random((rank % 3, 4), "f4") for rank in range(case.size)]
        case.assert_same(case.comm.all_gather(case.make(pieces[case.rank])), np.concatenate(pieces))
        counts = [(rank + 1) % 3 for rank in range(case.size)]
        values = case.random((case.size, sum(counts), 2), "i4")
        own = case.make(values[case.rank])
        case.assert_same(case.comm.broadcast(own, root=1, in_place=False), values[1])
        expected = np.split(values.sum(0, "i4"), np.cumsum(counts)[:-1])[case.rank]
        case.assert_same(case.comm.reduce_scatter(own, counts), expected)

    @each("numpy", "jax")
    def test_a_read_only_array_is_sent_and_never_written(self, case):
        values = case.random((case.size, 40_000))
        own = case.make(values[case.rank])
        if case.library.name == "numpy":
            # A write to this would end the process.
            path = case.folder() / str(case.rank)
            own.tofile(path)
            with path.open("rb") as file:
                own = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        case.assert_refused("read-only", lambda: case.comm.all_reduce(own))
        case.assert_refused("read-only", lambda: case.comm.broadcast(own))
        case.assert_same(
            case.comm.broadcast(
                own if case.rank == 0 else case.make(values[1]), in_place=case.library.is_mutable
            ),
            values[0],
        )
        case.assert_same(case.comm.all_gather(own), values.ravel())
        case.assert_same(own, values[case.rank])

    @each(*MUTABLE, all_routes=False)
    def test_ranks_that_differ_are_refused(self, case):
        dtype = "f4" if case.rank else "i4"
        own = case.make(np.ones(case.size, dtype))
        for call in (
            case.comm.all_reduce,
            case.comm.broadcast,
            case.comm.all_gather,
            case.comm.reduce_scatter,
        ):
            case.assert_refused("the ranks disagree", lambda call=call: call(own))
        case.assert_refused('"mean"', lambda: case.comm.all_reduce(own, "sum" if case.rank else "mean"))
        case.assert_refused("not bool", lambda: case.comm.all_reduce(case.make(np.ones(2, bool))))
        case.assert_refused("does not exist", lambda: case.comm.broadcast(1, root=case.size))

    @each("numpy", all_routes=False)
    def test_split_and_close(self, case):
        with case.comm.split(case.rank % 2, key=-case.rank) as half:
            members = list(range(case.rank % 2, case.size, 2))[::-1]
            self.assertEqual(half.all_gather(case.rank).tolist(), members)
            self.assertIn(
                f"rank {members.index(case.rank)} of {len(members)} on {case.comm.backend}", repr(half)
            )
        self.assertTrue(half.closed)
        self.assertRaisesRegex(rankweave.InvalidError, "has been closed", half.barrier)
        self.assertGreater(case.comm.counters()["operations"], 0)

    @each("numpy", all_routes=False)
    def test_keywords_are_runtime_keys(self, case):
        rankweave.Comm(
            backend="cpu", timeout=datetime.timedelta(minutes=1), threads=np.int64(1), mpi_gpu_aware=False
        ).close()
        case.assert_refused(
            "timeout", lambda: rankweave.Comm(backend="cpu", **({"timeuot": 1} if case.rank else {}))
        )
        case.assert_refused("no key takes", lambda: rankweave.Comm(backend=object() if case.rank else "cpu"))
        case.assert_refused("mpi4py", lambda: rankweave.Comm("world"))


class Plans(Test):
    PATH = ROOT / "configs/plans/ring_allreduce_4.json"

    @each(all_routes=False)
    def test_a_plan_runs_its_collective(self, case):
        if case.size != 4:
            self.skipTest("the plan is for four ranks")
        values = case.random((4, 7, 3), "i4")
        case.assert_same(
            case.comm.run_plan(self.PATH, case.make(values[case.rank])), values.sum(0, "i4").ravel()
        )

    def test_a_plan_is_checked_as_it_loads(self):
        plan = rankweave.Plan(self.PATH)
        self.assertEqual((plan.collective, plan.ranks, plan.output_length(10)), ("allreduce", 4, 10))
        self.assertEqual(plan.inspect(2, 10)["total_recv"], 10)
        self.assertIn("allreduce for 4 ranks", repr(plan))
        with self.assertRaises(rankweave.InvalidError):
            rankweave.Plan.from_json(self.PATH.read_text().replace('"allreduce"', '"broadcast"'))
        self.assertRaises(rankweave.InvalidError, plan.for_ranks, 3)
