import numpy as np
import rankweave
from common import BFLOAT16, HAS_GPU, MUTABLE, Test, each


class Layer:
    """Random tokens for all ranks, of which the last has none, and what a plain model says of them."""

    def __init__(self, case, dtype, choices=3, width=6):
        self.experts = 2 * case.size
        lengths = [*case.rng.integers(1, 9, case.size - 1), 0]
        self.tokens = [case.random((length, width), dtype) for length in lengths]
        self.ids = [case.rng.integers(-1, self.experts, (length, choices)) for length in lengths]
        self.weights = [case.random((length, choices), "f4") for length in lengths]
        pairs = [
            (ids[token, choice], rows[token])
            for rows, ids in zip(self.tokens, self.ids, strict=True)
            for token, choice in np.ndindex(ids.shape)
        ]
        own = [[row for chosen, row in pairs if chosen == 2 * case.rank + expert] for expert in range(2)]
        self.counts = np.array([len(rows) for rows in own])
        self.rows = np.array([row for rows in own for row in rows], dtype).reshape(-1, width)
        # Expert e multiplies by 2^e, which is exact.
        self.answers = (
            self.rows.astype("f8") * np.repeat(2.0 ** (2 * case.rank + np.arange(2)), self.counts)[:, None]
        ).astype(dtype)
        factors = np.where(
            self.ids[case.rank] < 0, 0, 2.0 ** self.ids[case.rank] * self.weights[case.rank]
        ).sum(1)
        self.sums = self.tokens[case.rank].astype("f8") * factors[:, None]


class Experts(Test):
    @each()
    def test_dispatch_and_combine_agree_with_a_model(self, case):
        for dtype, index in ((BFLOAT16, "i8"), ("f4", "i4"), ("f8", "i8")):
            layer = Layer(case, dtype)
            routed = case.comm.dispatch(
                case.make(layer.tokens[case.rank]),
                case.make(layer.ids[case.rank].astype(index)),
                experts=layer.experts,
            )
            case.assert_same(routed.rows, layer.rows)
            case.assert_same(routed.counts, layer.counts)
            weights = layer.weights[case.rank].astype(
                "f8" if dtype == "f8" and case.library.name == "buffer" else "f4"
            )
            sums = case.comm.combine(case.make(layer.answers), routed, case.make(weights))
            case.assert_close(sums, layer.sums, dtype, roundings=1 if dtype == BFLOAT16 else 8)

    @each("numpy", all_routes=False)
    def test_strided_tokens_a_capacity_and_changed_expert_numbers(self, case):
        layer = Layer(case, "f8")
        ids = layer.ids[case.rank].copy()
        routed = case.comm.dispatch(
            np.asfortranarray(layer.tokens[case.rank]), ids, layer.experts, capacity=100
        )
        ids[...] = 0
        self.assertEqual(len(routed.rows), 100)
        case.assert_same(routed.rows[: len(layer.rows)], layer.rows)
        kept = (layer.ids[case.rank] >= 0).sum(1, keepdims=True)
        case.assert_close(case.comm.combine(routed.rows, routed), kept * layer.tokens[case.rank])

    @each(*MUTABLE, all_routes=False)
    def test_a_prepared_layer(self, case):
        if not case.library.on_device(case.comm):
            return
        layer = Layer(case, "f4")
        tokens, ids, weights = (
            case.make(each[case.rank]) for each in (layer.tokens, layer.ids, layer.weights)
        )
        rows, counts = case.make(np.zeros_like(layer.rows)), case.make(np.zeros(2, "i8"))
        sums = case.make(np.zeros_like(layer.tokens[case.rank]))
        group = case.comm.group()
        group.dispatch(tokens, ids, rows, counts, experts=layer.experts)
        group.combine(case.make(layer.answers), ids, weights, sums, experts=layer.experts)
        with group.prepare() as prepared:
            prepared.enqueue()
            prepared.wait()
        case.assert_same(rows, layer.rows)
        case.assert_close(sums, layer.sums, "f4")

    @each("numpy", all_routes=False)
    def test_wrong_arguments_on_one_rank(self, case):
        tokens, ids = np.ones((2, 3)), np.zeros((2, 1), int)
        mistakes = {
            "77": (tokens, ids + 77, case.size),
            "shape (2, k)": (tokens, ids[:1], case.size),
            "int32 or int64": (tokens, ids * 1.0, case.size),
            "evenly": (tokens, ids, case.size + 1),
            "the ranks disagree": (tokens.astype("i8"), ids, case.size),
        }
        for words, wrong in mistakes.items():
            case.assert_refused(
                words,
                lambda wrong=wrong: case.comm.dispatch(
                    *(wrong if case.rank == 1 else (tokens, ids, case.size))
                ),
            )
        routed = case.comm.dispatch(tokens, ids, case.size)
        case.assert_refused(
            "`weights` must be", lambda: case.comm.combine(routed.rows, routed, np.ones((2, 1 + case.rank)))
        )
        case.assert_refused("rows", lambda: case.comm.combine(routed.rows[:1], routed))


class Gradients(Test):
    @each("torch")
    def test_a_layer_has_the_gradients_of_one_process(self, case):
        import rankweave.torch
        import torch

        layer, rank = Layer(case, "f8"), case.rank
        matrices, probes = (
            case.random((layer.experts, 6, 4)),
            [case.random((len(ids), 4)) for ids in layer.ids],
        )

        def leaf(values):
            return torch.tensor(
                values, dtype=torch.float64, device="cuda" if HAS_GPU else "cpu", requires_grad=True
            )

        tokens, weights, own = (
            leaf(layer.tokens[rank]),
            leaf(layer.weights[rank]),
            leaf(matrices[2 * rank : 2 * rank + 2]),
        )
        routed = rankweave.torch.dispatch(case.comm, tokens, case.make(layer.ids[rank]), layer.experts)
        answers = torch.cat(
            [
                (rows @ matrix).tanh()
                for rows, matrix in zip(routed.rows.split(routed.counts.tolist()), own, strict=True)
            ]
        )
        sums = rankweave.torch.combine(case.comm, answers, routed, weights)
        (sums * case.make(probes[rank])).sum().backward()

        all_tokens, all_weights, all_matrices = (
            leaf(np.concatenate(layer.tokens)),
            leaf(np.concatenate(layer.weights)),
            leaf(matrices),
        )
        ids = case.make(np.concatenate(layer.ids))
        all_answers = torch.einsum("ti,tkio->tko", all_tokens, all_matrices[ids]).tanh()
        all_sums = (all_answers * (all_weights * (ids >= 0))[..., None]).sum(1)
        (all_sums * case.make(np.concatenate(probes))).sum().backward()

        start = sum(map(len, layer.ids[:rank]))
        mine = slice(start, start + len(layer.ids[rank]))
        pairs = [
            (sums, all_sums[mine]),
            (tokens.grad, all_tokens.grad[mine]),
            (weights.grad, all_weights.grad[mine]),
        ]
        for found, expected in [*pairs, (own.grad, all_matrices.grad[2 * rank : 2 * rank + 2])]:
            case.assert_close(found, case.values(expected), roundings=500)

    @each("torch")
    def test_the_gradient_of_all_to_allv_goes_back(self, case):
        import rankweave.torch

        counts = case.rng.integers(0, 4, (case.size, case.size))
        rows = case.make(case.random((4 * case.size, 2))[: counts[case.rank].sum()]).requires_grad_()
        received, arrived = rankweave.torch.all_to_allv(case.comm, rows, counts[case.rank].tolist())
        self.assertEqual(arrived, counts[:, case.rank].tolist())
        ((case.rank + 1) * received**2).sum().backward()
        factors = np.repeat(np.arange(1, case.size + 1), counts[case.rank])[:, None]
        case.assert_close(rows.grad, 2 * factors * case.values(rows))

    @each("torch", all_routes=False)
    def test_tensors_that_dlpack_would_misstate_are_refused(self, case):
        tensor = case.make(case.random((case.size,), "c16"))
        for words, wrong in {
            "gradient": tensor.clone().requires_grad_(),
            "resolve_conj": tensor.conj(),
            "resolve_neg": tensor.conj().imag,
        }.items():
            case.assert_refused(
                words, lambda wrong=wrong: case.comm.all_gather(wrong), rankweave.InvalidError
            )
