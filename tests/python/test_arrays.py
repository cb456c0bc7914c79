import itertools

import h5py
import numpy as np
import rankweave
from common import BFLOAT16, MUTABLE, WITH_ARITHMETIC, WITH_VIEWS, Test, each


def uneven(case, whole, axis):
    """`whole` in pieces of random lengths, of which some are empty."""
    ends = np.sort(case.rng.integers(0, whole.shape[axis] + 1, case.size - 1))
    return case.comm.array(case.make(np.split(whole, ends, axis)[case.rank]), axis)


def grid_of(case, ndim):
    grid = [1] * ndim
    grid[0], grid[-1] = (2, case.size // 2) if case.size % 2 == 0 else (1, case.size)
    return grid


class Arrays(Test):
    def assert_holds(self, case, array, expected):
        self.assertEqual(array.shape, expected.shape)
        case.assert_same(array.local, expected[array.slices])
        case.assert_same(array.gather(), expected)

    @each()
    def test_pieces_are_joined_without_a_copy_and_redistributed(self, case):
        for dtype, axis in (("c16", 0), (BFLOAT16, 1), ("i1", -1)):
            whole = case.random((5, 7, 3), dtype)
            array = uneven(case, whole, axis)
            self.assertIs(case.comm.array(array.local, axis).local, array.local)
            self.assert_holds(case, array, whole)
            for other in range(3):
                case.assert_same(
                    array.redistribute(axis=other).local, np.array_split(whole, case.size, other)[case.rank]
                )
            self.assert_holds(case, array.redistribute(grid=grid_of(case, 3)), whole)

    @each(*WITH_ARITHMETIC, all_routes=False)
    def test_transposes(self, case):
        whole = case.random((5, 7, 6), "f4")
        pencils = uneven(case, whole, 1).redistribute(grid=grid_of(case, 3))
        self.assert_holds(case, pencils.T, whole.T)
        for axes in itertools.permutations(range(3)):
            self.assert_holds(case, pencils.transpose(axes).redistribute(1), whole.transpose(axes))
        self.assertRegex(
            repr(pencils),
            r"DistArray \(5, 7, 6\) of .*float32 in \w+, on a grid of \(.*\); rank \d has \[\d:",
        )

    @each(*WITH_ARITHMETIC, all_routes=False)
    def test_slices(self, case):
        whole, s = case.random((9, 8, 5), "i8"), np.s_
        keys = [
            s[2:7],
            s[::3, 1:, -2:],
            s[4],
            s[:, -1],
            s[..., 2],
            s[1::2, None, 3, :],
            s[5:5],
            s[-100:100:4, 7:2],
            s[3, 2],
        ]
        for array in (
            uneven(case, whole, 0),
            case.comm.distribute(case.make(whole.T), grid=grid_of(case, 3)).T,
        ):
            for key in keys:
                self.assert_holds(case, array[key], whole[key])
            self.assertEqual(array[8, -3, np.int64(0)], whole[8, -3, 0])
        for key, words in (
            (9, "outside"),
            (s[::-1], "positive"),
            ([1, 2], "list"),
            (s[0, 0, 0, 0], "too many"),
        ):
            case.assert_refused(words, lambda key=key: array[key])

    @each(*WITH_VIEWS, all_routes=False)
    def test_assignment_writes_the_callers_memory(self, case):
        whole, other = case.random((8, 8)), case.random((8, 8), "f4")
        array, source = uneven(case, whole, 0), uneven(case, other, 1)
        for target, values in ((array, source), (whole, other)):
            target[1:7:2, :4] = values[:3, 4:]
            target[5] = values[:, 2]
            target[:2, -1] = 3
            target += values.T
            target[...] = target.T
            target -= target.T * 0.5
            target *= 2
        self.assert_holds(case, array, whole)

    @each(*WITH_ARITHMETIC, all_routes=False)
    def test_arithmetic_across_cuts(self, case):
        x, y = case.random((6, 9), "c16"), case.random((9, 6))
        a, b = uneven(case, x, 0), uneven(case, y, 0)
        formula = lambda a, b: np.float64(2) * a.conj() - b.T / 4 + (1 - a * b.T) ** 2 + abs(-a) + 1j / a
        case.assert_close(formula(a, b).gather(), formula(x, y), "c16")
        for array, whole in ((a, x), (b.redistribute(grid=grid_of(case, 2)), y), (a.T[2:], x.T[2:])):
            for found, expected in (
                (array.trace(), whole.trace()),
                (array.sum(), whole.sum()),
                (array.norm(), np.linalg.norm(whole)),
            ):
                self.assertLess(abs(found - expected), 1e-12)
        self.assertEqual(uneven(case, np.full((4, 4), 3, "i4"), 1).norm(), 12)
        self.assertEqual(uneven(case, np.ones((30, 30), BFLOAT16), 1).sum(), 900)
        self.assert_holds(case, case.comm.eye(7, like=b, grid=grid_of(case, 2)), np.eye(7))
        self.assert_holds(case, case.comm.zeros(5, "int32", like=b), np.zeros(5, "i4"))
        self.assert_holds(case, b.astype(np.float32).copy(), y.astype("f4"))
        self.assert_holds(case, b + case.comm.distribute(y, 1), 2 * y)
        case.assert_refused("different shapes", lambda: a + b)
        self.assertRaises(rankweave.InvalidError, lambda: a + x)
        self.assertRaises(TypeError, np.asarray, a)

    @each(*MUTABLE)
    def test_halos(self, case):
        whole, grid = case.random((6, 8)), grid_of(case, 2)
        rows, columns = case.comm.distribute(whole, grid=grid).slices
        expected = np.pad(np.pad(whole, ((2, 2), (0, 0)), "wrap"), ((0, 0), (1, 1)), constant_values=-1)
        expected = expected[rows.start : rows.stop + 4, columns.start : columns.stop + 2]
        for is_prepared in (False, True):
            padded = case.make(np.pad(whole[rows, columns], ((2, 2), (1, 1)), constant_values=-1))
            array = case.comm.array(padded, grid=grid, ghosts=(2, 1))
            if is_prepared:
                target, group = case.comm.zeros(whole.shape, axis=1, like=padded), case.comm.group()
                group.exchange_halo(array, [True, False])
                group.redistribute(array, target)
                with group.prepare() as prepared:
                    prepared.run()
                self.assert_holds(case, target, whole)
            else:
                array.exchange_halo([True, False])
            case.assert_same(padded, expected)

    @each("numpy", all_routes=False)
    def test_pieces_that_do_not_fit(self, case):
        mistakes = {
            "leave room for": np.zeros((2, 4)),
            "disagree": np.zeros((2, 3), "i8"),
            "no axis": np.zeros(()),
            "not an array": 3,
        }
        for words, wrong in mistakes.items():
            case.assert_refused(
                words, lambda wrong=wrong: case.comm.array(wrong if case.rank == 1 else np.zeros((2, 3)))
            )
        array = case.comm.zeros((4, 4))
        case.assert_refused("disagree", lambda: array.redistribute(min(case.rank, 1)))
        case.assert_refused("does not arrange", lambda: array.redistribute(grid=(7, 7)))
        case.assert_refused("memory", lambda: case.comm.zeros((1 << 25, 1 << 25)), rankweave.OutOfMemoryError)


class Products(Test):
    @each()
    def test_any_cuts(self, case):
        for dtype, (first, second) in zip(
            ("f8", "c16", "f4", "c8"), itertools.product(range(2), repeat=2), strict=True
        ):
            x, y = case.random((23, 17), dtype), case.random((17, 11), dtype)
            case.assert_close(
                (uneven(case, x, first) @ uneven(case, y, second)).gather(), x.astype("c16") @ y, dtype
            )

    @each(*WITH_ARITHMETIC, all_routes=False)
    def test_views_vectors_and_mixed_types(self, case):
        x, y, v = case.random((20, 18)), case.random((20, 14), "f4"), case.random((20,), "i4")
        a, b, vector = uneven(case, x, 0), uneven(case, y, 1), uneven(case, v, 0)
        for formula in (
            lambda a, b, v: a.T @ b,
            lambda a, b, v: a[::2, ::3].T @ b[5:15, ::2],
            lambda a, b, v: v @ a,
            lambda a, b, v: a.T @ v,
            lambda a, b, v: a[:0].T @ b[:0],
        ):
            case.assert_close(formula(a, b, vector).gather(), formula(x, y, v))
        half = x.astype(BFLOAT16)
        case.assert_close(
            (a.astype("bf16").T @ uneven(case, half, 1)).gather(),
            half.astype("f8").T @ half.astype("f8"),
            "f4",
        )

    @each("numpy", "cupy", all_routes=False)
    def test_a_gemm_steps_keys(self, case):
        x, y, z = case.random((15, 12), "c16"), case.random((10, 15), "c16"), case.random((12, 10))
        a, b, c, report = uneven(case, x, 1), uneven(case, y, 0), uneven(case, z, 1), {}
        found = rankweave.matmul(
            a,
            b,
            alpha=2j,
            beta=-1,
            c=c,
            transa="C",
            transb="T",
            grid=grid_of(case, 2),
            panel=4,
            verify=True,
            method="native",
            report=report,
        )
        case.assert_close(found.gather(), 2j * x.conj().T @ y.T - z, "c16")
        case.assert_same(c.gather(), z)
        self.assertEqual(
            (list(found.grid), report["method"], report["residual"] < 1e-14),
            (grid_of(case, 2), "native", True),
        )
        case.assert_close(rankweave.matmul(c.T, c, dtype="f32").gather(), z.T @ z, "f4")
        same = [
            rankweave.matmul(c.redistribute(axis), c.T, reproducible=True, report=report).gather()
            for axis in (0, 1)
        ]
        case.assert_same(same[0], case.values(same[1]))
        self.assertEqual(report["method"], "int8")
        mistakes = [
            ({"metod": "auto"}, "method"),
            ({"beta": 1}, "needs `c`"),
            ({"dtype": "f64"}, "imaginary"),
            ({"transa": "X"}, '"X"'),
            ({"dtype": "c64", "alpha": 1e99}, "range"),
        ]
        for keys, words in mistakes:
            case.assert_refused(
                words, lambda keys=keys: rankweave.matmul(b, a, **(keys if case.rank == 1 else {}))
            )
        case.assert_refused("12", lambda: a @ b)
        case.assert_refused("Comm.array", lambda: rankweave.matmul(a, y))

    @each(all_routes=False)
    def test_symmetric_products(self, case):
        x, y = case.random((9, 14), "c16"), case.random((14, 14), "c16")
        a, b = uneven(case, x, 1), uneven(case, y, 0)
        case.assert_close(rankweave.syrk(a, alpha=1j).gather(), np.tril(1j * x @ x.T), "c16")
        updated = np.tril(y, -1) + np.triu(x.conj().T @ x + 2 * (y - 1j * np.diag(y.diagonal().imag)))
        case.assert_close(rankweave.herk(a, triangle="U", trans="C", beta=2, c=b).gather(), updated, "c16")
        lower = np.tril(y, -1)
        case.assert_close(rankweave.symm(b, b).gather(), (np.tril(y) + lower.T) @ y, "c16")
        hermitian = lower + lower.conj().T + np.diag(y.diagonal().real)
        case.assert_close(rankweave.hemm(b, a, side="R").gather(), x @ hermitian, "c16")
        case.assert_refused("triangle", lambda: rankweave.syrk(a, triangle="L" if case.rank else "lower"))
        case.assert_refused("must be real", lambda: rankweave.herk(a, alpha=1j))
        case.assert_refused("square", lambda: rankweave.symm(a, b))

    @each(*WITH_ARITHMETIC, all_routes=False)
    def test_purification_converges(self, case):
        basis, _ = np.linalg.qr(case.random((24, 24)))
        h = case.comm.distribute(case.make(basis * np.linspace(-1, 1, 24) @ basis.T))
        p = (case.comm.eye(24, like=h) - h / h.norm()) / 2
        for _ in range(100):
            square = p @ p
            if (square - p).norm() < 1e-12:
                break
            p = square if p.trace() > 9 else 2 * p - square
        case.assert_close(p.gather(), basis[:, :9] @ basis[:, :9].T, roundings=1e5)


class Files(Test):
    @each(all_routes=False)
    def test_written_and_read_back(self, case):
        path, whole, ids = case.folder() / "out.h5", case.random((7, 6, 5), "c8"), case.random((9,), "u1")
        array = uneven(case, whole, 1)
        case.comm.write(
            path,
            {"/a": array, "step": 3, "edges": np.arange(4.0) + case.rank},
            attrs={"/a": {"unit": "m", "origin": np.array([0.5, 1])}},
        )
        case.comm.write(
            str(path), {"/group/ids": uneven(case, ids, 0)}, mode="a", compression="gzip", chunks=[4]
        )
        with h5py.File(path, locking=False) as file:
            self.assertTrue((file["a"][()] == whole).all() and (file["group/ids"][()] == ids).all())
            self.assertEqual(
                (file["step"][()], file["edges"][()].tolist(), file["a"].attrs["unit"]),
                (3, [0, 1, 2, 3], "m"),
            )
            self.assertEqual((file["group/ids"].compression, file["group/ids"].chunks), ("gzip", (4,)))
        case.assert_same(
            case.comm.read(path, "/a", axis=2, like=array).local,
            np.array_split(whole, case.size, 2)[case.rank],
        )
        case.assert_same(
            case.comm.read(path, "/a", index=np.s_[-1, ::2], dtype="complex128", like=array).gather(),
            whole[-1, ::2].astype("c16"),
        )
        read = case.comm.read(path, "group/ids").gather()
        self.assertEqual((type(read), read.dtype, read.tolist()), (np.ndarray, ids.dtype, ids.tolist()))
        self.assertEqual(
            (case.comm.read(path, "step"), case.comm.read_attribute(path, "/a", "origin")), (3, [0.5, 1])
        )

    @each("numpy", all_routes=False)
    def test_series_slices_and_mistakes(self, case):
        path, frames = case.folder() / "run.h5", case.random((3, 5, 4))
        for step, frame in enumerate(frames):
            case.comm.append(path, {"u": uneven(case, frame, 0), "time": step / 2})
            case.comm.append(path, {"wide": uneven(case, frame, 0)}, axis=-1)
        case.comm.write(path, {"u": uneven(case, -frames[1, :, ::2], 1)}, "a", index=np.s_[1, ..., ::2])
        out = case.comm.zeros((5, 4), ghosts=1)
        case.assert_same(case.comm.read(path, "u", index=1, out=out).gather(), frames[1] * [-1, 1, -1, 1])
        case.assert_same(case.comm.read(path, "wide").gather(), np.concatenate(frames, 1))
        self.assertEqual(case.comm.read(path, "time", index=-1), 1.0)
        before = path.read_bytes()
        case.assert_refused("nothing", lambda: case.comm.read(path, "nothing"))
        case.assert_refused("/u", lambda: case.comm.write(path, {"u": out}, "a"))
        case.assert_refused("mode", lambda: case.comm.write(path, {}, "r" if case.rank else "a"))
        case.assert_refused("disagree", lambda: case.comm.write(path, {"v": out} if case.rank else {}, "a"))
        case.assert_refused(
            "not an array", lambda: case.comm.write(path, {"v": out if case.rank else {}}, "a")
        )
        self.assertEqual(path.read_bytes(), before)

    @each("numpy", all_routes=False)
    def test_a_job(self, case):
        folder, x = case.folder(), case.random((12, 5))
        case.comm.write(folder / "in.h5", {"A": x})
        if case.rank == 0:
            source = '{ file = "in.h5", dataset = "/A" }'
            (folder / "job.toml").write_text(
                f'[output]\nfile = "out.h5"\n[[step]]\nop = "gemm"\na = {source}\nb = {source}\ntransa = "T"\nresult = "/C"\n'
            )
        case.comm.barrier()
        (report,) = case.comm.run_job(folder / "job.toml", {"step.1.alpha": 2}, output=folder / "other.h5")
        self.assertEqual((report["op"], report["shape"]), ("gemm", [5, 5]))
        case.assert_close(case.comm.read(folder / "other.h5", "/C").gather(), 2 * x.T @ x)
        case.assert_refused(
            "none.toml",
            lambda: case.comm.run_job(folder / ("none.toml" if case.rank else "job.toml")),
            rankweave.Error,
        )
