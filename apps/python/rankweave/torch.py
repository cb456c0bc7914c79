"""all_to_allv, dispatch and combine for PyTorch's autograd. Only this module imports torch.

The backward pass of each is a collective call. So every rank must reach it, in the same order: a rank that has no rows
must still keep its empty tensors in the graph, and call `backward`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ._comm import Comm
from ._experts import Routed
from ._files import Path
from ._kinds import Array, convert, counts_like, counts_list
from ._native import Plan

__all__ = ["all_to_allv", "combine", "dispatch"]


def _plain(tensor: Any) -> Any:
    """Anything but a tensor is left for the call to refuse on all ranks."""
    return tensor.detach().resolve_conj().resolve_neg() if isinstance(tensor, torch.Tensor) else tensor


class _AllToAllv(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, comm: Comm, send_counts: Any, plan: Any
    ) -> tuple[torch.Tensor, Any]:
        received, counts = comm.all_to_allv(_plain(rows), send_counts, plan)
        context.comm, context.counts = comm, counts_list(comm._native, counts)
        return received, context.counts[:]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor, _: None) -> tuple[torch.Tensor, None, None, None]:
        returned, _counts = all_to_allv(context.comm, gradient, context.counts)
        return returned, None, None, None


def all_to_allv(
    comm: Comm, rows: torch.Tensor, send_counts: Sequence[int] | Array, plan: Plan | Path | None = None
) -> tuple[torch.Tensor, Array]:
    """`Comm.all_to_allv`, differentiable in `rows`. The gradient goes back without the plan."""
    received, counts = _AllToAllv.apply(rows, comm, send_counts, plan)
    return received, counts_like(comm._native, counts, send_counts)


class _Dispatch(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(
        context: Any, tokens: torch.Tensor, comm: Comm, expert_ids: Array, experts: int
    ) -> tuple[torch.Tensor, Routed]:
        routed = comm.dispatch(_plain(tokens), expert_ids, experts)
        # The graph must not hold its own output.
        context.comm, context.way = comm, dataclasses.replace(routed, rows=None)
        return routed.rows, context.way

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator, unused-ignore]
    def backward(context: Any, gradient: torch.Tensor, _: None) -> tuple[torch.Tensor, None, None, None]:
        return context.comm.combine(_plain(gradient), context.way), None, None, None


def dispatch(comm: Comm, tokens: torch.Tensor, expert_ids: Array, experts: int) -> Routed:
    """`Comm.dispatch`, whose `rows` are differentiable in `tokens`."""
    rows, way = _Dispatch.apply(tokens, comm, expert_ids, experts)
    routed: Routed = dataclasses.replace(way, rows=rows)
    return routed


class _Combine(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(
        context: Any, answers: torch.Tensor, weights: torch.Tensor | None, comm: Comm, routed: Routed
    ) -> torch.Tensor:
        sums: torch.Tensor = comm.combine(_plain(answers), routed, _plain(weights))
        context.comm, context.way = comm, dataclasses.replace(routed, rows=None)
        context.save_for_backward(answers, weights)
        return sums

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator, unused-ignore]
    def backward(
        context: Any, gradient: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None, None, None]:
        # Both gradients are computed whether or not this rank needs them, since another may.
        (answers, weights), comm, way = context.saved_tensors, context.comm, context.way
        count = int(way.counts.sum())
        arrived = comm.dispatch(_plain(gradient), way._expert_ids, way.experts, capacity=count).rows
        for_answers = torch.zeros_like(answers)
        if weights is None:
            for_answers[:count] = arrived
            return for_answers, None, None, None

        # With each choice as a token of its own, a weight goes to the row of its answer, and a number comes back from there.
        wide = torch.promote_types(answers.dtype, torch.float32)
        choices = convert(comm._native, way._expert_ids, _plain(answers)).reshape(-1, 1)
        by_row = comm.dispatch(
            _plain(weights).to(answers.device, wide).reshape(-1, 1), choices, way.experts, capacity=count
        )
        width = answers.shape[1:].numel()
        arrived = arrived.to(wide).reshape(count, width)
        for_answers[:count] = (arrived * by_row.rows).reshape(count, *answers.shape[1:])
        products = (arrived * answers[:count].reshape(count, width)).sum(1, keepdim=True)
        return for_answers, comm.combine(products, by_row).reshape(weights.shape).to(weights), None, None


def combine(
    comm: Comm, answers: torch.Tensor, routed: Routed, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """`Comm.combine`, differentiable in `answers` and `weights`."""
    sums: torch.Tensor = _Combine.apply(answers, weights, comm, routed)
    return sums
