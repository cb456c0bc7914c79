"""The products of distributed matrices."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._array import DistArray, distributed
from ._cut import Cut, checked_grid, even_parts
from ._errors import InvalidError, collective
from ._kinds import dtype_name, facts
from ._options import options_text

HALVES = ("float16", "bfloat16")


class Symmetric(NamedTuple):
    """Which of the symmetric products a call is."""

    is_lower: bool
    is_hermitian: bool
    is_left: bool | None
    """Whether the symmetric factor is the left one. It is None for a rank-k update."""


class Product(NamedTuple):
    """A product's settings, as the compiled part takes them."""

    alpha: tuple[float, float]
    beta: tuple[float, float]
    transa: str
    transb: str
    options: str
    verify: bool
    symmetric: Symmetric | None


def _operand_type(arrays: Sequence[DistArray], factors: Sequence[complex], wanted: Any) -> str:
    """That of A and B: the one that was asked for, or else the widest of the inputs. Integers count as float64."""
    names = {facts(array.padded).dtype for array in arrays}
    is_complex = any(name.startswith("complex") for name in names) or any(factor.imag for factor in factors)
    if wanted is not None:
        name = dtype_name(wanted)
        if is_complex and not name.startswith("complex"):
            raise InvalidError(f"the product is complex, and dtype={name} would drop its imaginary part")
        return name
    if len(names) == 1 and names <= set(HALVES) and not is_complex:
        return names.pop()
    is_single = names <= {*HALVES, "float32", "complex64"}
    return str(
        np.result_type("float32" if is_single else "float64", "complex64" if is_complex else "float32")
    )


def _as_type(array: DistArray, dtype: str) -> DistArray:
    return array if facts(array.padded).dtype == dtype else array.astype(dtype)


@collective
def matmul(
    a: DistArray,
    b: DistArray,
    *,
    alpha: complex = 1.0,
    beta: complex = 0.0,
    c: DistArray | None = None,
    transa: str = "N",
    transb: str = "N",
    dtype: Any = None,
    grid: Sequence[int] | None = None,
    block: Sequence[int] | None = None,
    verify: bool = False,
    report: dict[str, Any] | None = None,
    **keys: Any,
) -> DistArray:
    """A new array that holds `alpha * op(a) @ op(b) + beta * c`. The keywords are the keys of a job's gemm step.

    The operands may have any cuts, and be on the host or the device. Either may be a vector. The result is of the kind of
    `a` and on its device, and its rows are cut as those of op(a) are.

    transa, transb: "N", "T", or "C" for the conjugate transpose.
    dtype: the type of A and B, by default the wider of theirs. For float16 and bfloat16 the result is float32.
    grid: (P, Q) cuts the result evenly over so many ranks. (P, Q, L) fixes the schedule, with L layers along k.
    block: has no effect, since arrays are never block-cyclic.
    verify: checks the result against a random vector, and raises `VerificationError` if it is wrong.
    report: a dict to fill with what ran: the `method`, its `moduli` or `reason`, the `schedule` and the `residual`.
    keys: `method`, `reproducible`, `tf32`, `transfer`, `stationary`, `panel` and `look_ahead`.
    """
    if not all(isinstance(array, DistArray) for array in (a, b, a if c is None else c)):
        raise InvalidError("matmul takes distributed arrays: make them with Comm.array")
    if beta and c is None:
        raise InvalidError("`beta` is not 0, so the product needs `c`")
    if a.ndim > 2 or b.ndim > 2 or a.ndim == b.ndim == 1:
        raise InvalidError(
            f"matmul takes two matrices, or a matrix and a vector, and not {a.shape} and {b.shape}"
        )
    # A vector is a row of op(A) or a column of op(B), and the result loses that axis again.
    vector: Any = 0 if a.ndim == 1 else (slice(None), 0) if b.ndim == 1 else None
    if vector is not None:
        c = c if c is None else c[None] if a.ndim == 1 else c[:, None]
        a = a if a.ndim == 2 else a[None] if transa == "N" else a[:, None]
        b = b if b.ndim == 2 else b[:, None] if transb == "N" else b[None]

    comm, symmetric, factors = a.comm, keys.pop("_symmetric", None), (complex(alpha), complex(beta))
    # A rank-k update keeps the other triangle of `c`.
    is_update = symmetric is not None and symmetric.is_left is None
    addend = [c] if c is not None and (beta or is_update) else []
    operand_type = _operand_type([a, b], factors, dtype)
    if (
        dtype is None
        and addend
        and (operand_type not in HALVES or facts(addend[0].padded).dtype != "float32")
    ):
        operand_type = _operand_type([a, b, *addend], factors, None)
    result_type = "float32" if operand_type in HALVES else operand_type
    _operand_type(addend, (), result_type)
    a, b = (
        [_as_type(a, operand_type)] * 2 if b is a else [_as_type(a, operand_type), _as_type(b, operand_type)]
    )

    rows = a._cut if transa == "N" else a._cut.rearranged([1, 0])
    shape = (rows.shape[0], b.shape[1] if transb == "N" else b.shape[0])
    if grid is not None and len(grid) == 2:
        cut = Cut.even(shape, checked_grid(2, comm.size, 0, grid))
    else:
        cut, keys["grid"] = Cut((rows.lengths[0], even_parts(shape[1], rows.grid[1])), rows.divided), grid
    piece = a._kind.empty(a._native, a.padded, cut.piece_shape(comm.rank), result_type)
    if is_update and not addend:
        _native.clear(a._native, piece)
    for term in addend:
        comm._at_once.redistribute(_as_type(term, result_type)._with_ghosts(comm), distributed(piece, cut))

    b._with_ghosts(comm)
    first, second = ((factor.real, factor.imag) for factor in factors)
    product = Product(first, second, transa, transb, options_text(keys), verify, symmetric)
    ran = _native.matmul(
        a._native,
        distributed(a.local, a._cut),
        distributed(b.local, b._cut),
        distributed(piece, cut),
        product,
    )
    if report is not None:
        report.update(json.loads(ran))
    result = DistArray(comm, a._kind.finish(piece), cut)
    return result if vector is None else result[vector]


def _symmetric(triangle: str, is_hermitian: bool, side: str | None, *matrices: DistArray) -> Symmetric:
    if triangle not in ("L", "U") or side not in ("L", "R", None):
        raise InvalidError(
            f'`triangle` is "L" or "U", and `side` is "L" or "R", not {triangle!r} and {side!r}'
        )
    if any(getattr(matrix, "ndim", 2) != 2 for matrix in matrices):
        raise InvalidError("a symmetric product takes matrices")
    return Symmetric(triangle == "L", is_hermitian, None if side is None else side == "L")


def _update(a: DistArray, triangle: str, trans: str, transpose: str, keys: dict[str, Any]) -> DistArray:
    kind = _symmetric(triangle, transpose == "C", None, a)
    return matmul(a, a, transa=trans, transb=transpose if trans == "N" else "N", _symmetric=kind, **keys)


@collective
def syrk(a: DistArray, *, triangle: str = "L", trans: str = "N", **keys: Any) -> DistArray:
    """A new array with one triangle, "L" or "U", of `alpha * a @ a.T + beta * c`, in about half the time of `matmul`.

    With `trans="T"` the product is `a.T @ a`. The other triangle is that of `c`, or else zeros. `keys` are those of `matmul`.
    """
    return _update(a, triangle, trans, "T", keys)


@collective
def herk(a: DistArray, *, triangle: str = "L", trans: str = "N", **keys: Any) -> DistArray:
    """As `syrk`, with the conjugate transpose and `trans="C"`. The factors must be real, and the diagonal becomes so."""
    return _update(a, triangle, trans, "C", keys)


@collective
def symm(a: DistArray, b: DistArray, *, side: str = "L", triangle: str = "L", **keys: Any) -> DistArray:
    """`alpha * a @ b + beta * c`, or with `side="R"` `alpha * b @ a + beta * c`, where `a` is symmetric.

    Only its `triangle`, "L" or "U", counts. `keys` are those of `matmul`.
    """
    kind = _symmetric(triangle, False, side, a, b)
    return matmul(*((a, b) if kind.is_left else (b, a)), _symmetric=kind, **keys)


@collective
def hemm(a: DistArray, b: DistArray, *, side: str = "L", triangle: str = "L", **keys: Any) -> DistArray:
    """As `symm` for a Hermitian `a`. The imaginary parts of its diagonal count as 0."""
    kind = _symmetric(triangle, True, side, a, b)
    return matmul(*((a, b) if kind.is_left else (b, a)), _symmetric=kind, **keys)
