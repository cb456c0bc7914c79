import gc
import threading
import weakref

import numpy as np
import rankweave
from common import MUTABLE, WITH_VIEWS, Test, each
from rankweave import _native
from test_collectives import exchanged


def ring(case, group, sent, received):
    group.send(sent, (case.rank + 1) % case.size, tag=7)
    group.recv(received, (case.rank - 1) % case.size, tag=7)


def overwrite(case, array, values):
    _native.copy(case.comm._native, values, array)


class Groups(Test):
    @each(*MUTABLE)
    def test_each_way_to_end_gives_the_same(self, case):
        size, rank = case.size, case.rank
        counts = case.rng.integers(0, 4, (size, size))
        line, passed, summed, shared = (case.make(np.zeros((size, 3), "i8")) for _ in range(4))
        rows, arrived = case.make(np.zeros(counts[rank].sum())), case.make(np.zeros(counts[:, rank].sum()))
        gathered, scattered = case.make(np.zeros((size * size, 3), "i8")), case.make(np.zeros((1, 3), "i8"))

        def record():
            group = case.comm.group()
            ring(case, group, line, passed)
            group.all_reduce(summed)
            group.broadcast(shared, root=1)
            group.barrier()
            group.all_to_allv(rows, counts[rank], arrived, counts[:, rank])
            group.all_gather(line, gathered)
            group.reduce_scatter(line, scattered, op="max")
            return group

        def scoped():
            with record():
                pass

        def polled(request):
            while not request.test():
                pass

        with record().prepare() as prepared:
            ways = [
                scoped,
                lambda: polled(record().start()),
                prepared.run,
                lambda: (prepared.start(), prepared.wait()),
            ]
            for way in [*ways, lambda: (prepared.enqueue(), prepared.wait()), prepared.run]:
                lines, all_rows = (
                    case.random((size, size, 3), "i8"),
                    [case.random((sum(own),)) for own in counts],
                )
                for array in (line, summed, shared):
                    overwrite(case, array, lines[rank])
                overwrite(case, rows, all_rows[rank])
                way()
                case.assert_same(passed, lines[rank - 1])
                case.assert_same(summed, lines.sum(0))
                case.assert_same(shared, lines[1])
                case.assert_same(arrived, exchanged(all_rows, counts, rank))
                case.assert_same(gathered, lines.reshape(-1, 3))
                case.assert_same(scattered, lines.max(0)[rank : rank + 1])
        self.assertRaisesRegex(rankweave.InvalidError, "closed", prepared.run)

    @each(*WITH_VIEWS)
    def test_a_face_is_sent_into_another(self, case):
        cubes = case.random((case.size, 4, 5, 4), "c16")
        cube, expected = case.make(cubes[case.rank]), cubes[case.rank].copy()
        with case.comm.group() as group:
            ring(case, group, cube[:, :, 0], cube[:, :, 3].T)
        expected[:, :, 3] = cubes[case.rank - 1][:, :, 0].reshape(5, 4).T
        case.assert_same(cube, expected)

    @each(all_routes=False)
    def test_any_library_sends_to_numpy(self, case):
        values, received = case.random((case.size, 1000), "f4"), np.zeros(1000, "f4")
        with case.comm.group() as group:
            ring(case, group, case.make(values[case.rank]), received)
        self.assertTrue((received == values[case.rank - 1]).all())

    @each(*MUTABLE)
    def test_counts_on_the_device(self, case):
        if not case.library.on_device(case.comm):
            return
        size, rank = case.size, case.rank
        rows, out = (case.make(np.zeros((4 * size, 2), "f4")) for _ in range(2))
        sent, received = (case.make(np.zeros(size, "i8")) for _ in range(2))
        group = case.comm.group()
        group.all_to_allv_counted(rows, sent, out, received)
        with group.prepare() as prepared:
            for _ in range(2):
                counts, values = case.rng.integers(0, 5, (size, size)), case.random((size, 4 * size, 2), "f4")
                overwrite(case, rows, values[rank])
                overwrite(case, sent, counts[rank])
                prepared.enqueue()
                prepared.wait()
                expected = exchanged(
                    [own[: sum(each)] for own, each in zip(values, counts, strict=True)], counts, rank
                )
                case.assert_same(received, counts[:, rank])
                self.assertTrue((case.values(out)[: len(expected)] == expected).all())
            overwrite(case, sent, np.full(size, 5))
            prepared.enqueue()
            case.assert_refused("rows", prepared.wait)

    @each("numpy", "torch", all_routes=False)
    def test_arrays_in_flight_stay_alive_until_their_group_has_ended(self, case):
        values = case.random((case.size, 300_000))
        sent, received = case.make(values[case.rank]), case.make(np.zeros(300_000))
        # PyTorch may keep a tensor's memory and drop its Python object, so only numpy's can be watched.
        is_alive = weakref.ref(sent) if case.library.name == "numpy" else None
        group = case.comm.group()
        group.send(sent, (case.rank + 1) % case.size)
        group.start()
        del sent, group
        gc.collect()
        reused = [case.make(np.full(300_000, np.nan)) for _ in range(3)]
        self.assertTrue(is_alive is None or is_alive() is not None)
        case.comm.barrier()
        case.assert_same(case.comm.recv(received, (case.rank - 1) % case.size), values[case.rank - 1])
        for _ in reused:
            case.comm.barrier()
            case.comm.group().run()
        self.assertTrue(is_alive is None or is_alive() is None)

    @each("numpy", all_routes=False)
    def test_garbage_collection_on_one_rank_makes_no_call(self, case):
        group = case.comm.group()
        group.all_reduce(np.ones(3))
        prepared, unused, part = group.prepare(), case.comm.group(), case.comm.split(0)
        unused.all_reduce(np.ones(3))
        before = case.comm.counters()
        if case.rank == 1:
            del prepared, unused, part, group
            gc.collect()
        self.assertEqual(case.comm.counters(), before)
        self.assertEqual(case.comm.all_reduce(1), case.size)

    @each("numpy")
    def test_a_wait_has_a_timeout_and_can_be_cancelled(self, case):
        group = case.comm.group()
        group.recv(np.zeros(3), (case.rank + 1) % case.size, tag=99)
        request = group.start()
        self.assertEqual(
            (request.wait(0.01), request.test(), repr(request)),
            (False, False, "<rankweave.Request, under way>"),
        )
        errors = []
        thread = threading.Thread(
            target=lambda: errors.append(
                self.assertRaisesRegex(rankweave.InvalidError, "thread", request.test)
            )
        )
        thread.start()
        thread.join()
        self.assertEqual(len(errors), 1)
        self.assertTrue(request.cancel())
        self.assertRaises(rankweave.CancelledError, request.wait)
        self.assertRaisesRegex(rankweave.InvalidError, "already", group.barrier)

    @each("numpy")
    def test_wrong_arguments_reach_the_other_ranks(self, case):
        frozen = np.broadcast_to(np.zeros(1), 4)
        own = frozen if case.rank == 1 else np.zeros(4)
        for end in (rankweave.Group.run, rankweave.Group.prepare):
            group = case.comm.group()
            group.all_reduce(own)
            case.assert_refused("read-only", lambda end=end, group=group: end(group))

            group = case.comm.group()
            if case.rank < 2:
                group.recv(own, 0) if case.rank else group.send(own, 1)
                self.assertRaisesRegex(rankweave.InvalidError, "read-only" if case.rank else "", end, group)
            case.comm.barrier()

    @each("numpy")
    def test_an_exception_in_the_block_cancels_the_group_on_all_ranks(self, case):
        with (
            self.assertRaises(KeyError if case.rank == 0 else rankweave.CancelledError),
            case.comm.group() as group,
        ):
            group.all_reduce(np.ones(2))
            if case.rank == 0:
                raise KeyError
        self.assertEqual(case.comm.all_reduce(1), case.size)
