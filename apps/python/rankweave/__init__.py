"""MPI programs on GPUs: transfers, collectives, distributed arrays, GEMM and HDF5.

Start a script with mpirun or srun, or alone as one rank, and open a `Comm`:

    with rankweave.Comm() as comm:
        comm.all_reduce(x)

An array is one of numpy, CuPy, PyTorch or JAX, and is never copied on its way in. A result is of the same kind, and on
the same device. `rankweave.torch` has the differentiable calls.
"""

from ._array import DistArray
from ._comm import Comm
from ._errors import (
    CancelledError,
    Error,
    FileError,
    InternalError,
    InvalidError,
    OutOfMemoryError,
    PoisonedError,
    TimeoutError,
    UnavailableError,
    VerificationError,
)
from ._experts import Routed
from ._group import Group, PreparedGroup, Request
from ._matmul import hemm, herk, matmul, symm, syrk
from ._native import Buffer, Plan, __version__

__all__ = [
    "Buffer",
    "CancelledError",
    "Comm",
    "DistArray",
    "Error",
    "FileError",
    "Group",
    "InternalError",
    "InvalidError",
    "OutOfMemoryError",
    "Plan",
    "PoisonedError",
    "PreparedGroup",
    "Request",
    "Routed",
    "TimeoutError",
    "UnavailableError",
    "VerificationError",
    "__version__",
    "hemm",
    "herk",
    "matmul",
    "symm",
    "syrk",
]

# Tracebacks and help() then give the names that a program uses.
for _name in set(__all__) - {"Buffer", "Plan", "__version__"}:
    globals()[_name].__module__ = __name__
