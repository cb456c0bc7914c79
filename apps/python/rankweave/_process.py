"""This process's MPI: that it is mpi4py's too, and that it ends in good order."""

import atexit
import ctypes
import os
import sys
from typing import Any

from . import _native
from ._errors import Error, InvalidError, UnavailableError, describe

open_comms: list[_native.Comm] = []
"""In the order of their making, which all ranks share. This keeps garbage collection from ever closing one."""

# MPICH's MPI_MAX_LIBRARY_VERSION_STRING, which is the longest.
VERSION_BYTES = 8192


def _mpi_of(module: Any) -> tuple[int | None, str]:
    """The address of a function of the MPI that a compiled module is linked to, and that MPI's name."""
    # A library's handle searches only what that library depends on, whichever other MPI has been loaded.
    function = ctypes.CDLL(module.__file__).MPI_Get_library_version
    version = ctypes.create_string_buffer(VERSION_BYTES)
    function(version, ctypes.byref(ctypes.c_int()))
    name = version.value.decode(errors="replace").splitlines()[0].partition(",")[0]
    return ctypes.cast(function, ctypes.c_void_p).value, " ".join(name.split())


def fortran_handle(mpi_comm: Any) -> int | None:
    """That of a communicator of mpi4py's. It fails if mpi4py has another MPI, also for None."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None:
        (own, own_name), (theirs, their_name) = _mpi_of(_native), _mpi_of(mpi)
        if own != theirs:
            raise UnavailableError(
                f"rankweave was built for {own_name}, but mpi4py has loaded another MPI library, {their_name}. "
                "Reinstall one of them with MPICC set to the other's mpicc."
            )
    if mpi_comm is None:
        return None
    if mpi is None or not isinstance(mpi_comm, mpi.Comm):
        raise InvalidError(
            f"the first argument must be a communicator of mpi4py's, and is a {type(mpi_comm).__name__}"
        )
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise InvalidError("mpi4py's MPI is not running")
    return int(mpi_comm.py2f())


def close(comm: _native.Comm, exception: BaseException | None) -> None:
    """Closes a communicator. If this rank is leaving by an exception, the others get that as an error."""
    if comm in open_comms:
        open_comms.remove(comm)
    is_plain_exit = isinstance(exception, GeneratorExit) or (
        isinstance(exception, SystemExit) and not exception.code
    )
    if exception is None or is_plain_exit:
        comm.close(None, False)
    else:
        comm.close(describe(exception), isinstance(exception, Error) and exception.agreed)


@atexit.register
def _end(process: int = os.getpid()) -> None:
    if process != os.getpid():
        return
    # The interpreter keeps the exception that has ended the program. At a prompt, that has ended only one line.
    exception = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    _native.end_mpi_at_exit(exception is not None)
    while open_comms:
        close(open_comms[-1], exception)
