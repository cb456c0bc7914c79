"""The exceptions, and how one rank's becomes every rank's."""

import builtins
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from . import _native

P = ParamSpec("P")
R = TypeVar("R")


class Error(Exception):
    """A failure of Rankweave's."""

    agreed: bool = False
    """Whether every rank of the communicator has raised this same error."""


class InvalidError(Error, ValueError):
    """An argument, a job or a file is wrong. The communicator still works."""


class UnavailableError(Error):
    """A back end, transport or library that was asked for is not there."""


class OutOfMemoryError(Error, MemoryError):
    """The work needs more memory than there is, or than the cap allows."""


class TimeoutError(Error, builtins.TimeoutError):
    """A peer stayed silent for longer than the communicator's timeout."""


class CancelledError(Error):
    """An operation was withdrawn, or another rank was interrupted or has left with an exception."""


class PoisonedError(Error):
    """An earlier failure has left the communicator unusable. The message repeats that failure."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class VerificationError(Error):
    """A result has failed its check."""


class InternalError(Error):
    """MPI, a driver or a vendor library has failed."""


def describe(exception: BaseException) -> str:
    """The last line of its traceback."""
    return f"{type(exception).__name__}: {exception}".removesuffix(": ")


def as_error(exception: Exception) -> Error:
    """What a call has raised on this rank, as one of Rankweave's errors."""
    if isinstance(exception, Error):
        return exception
    # PyTorch's is no MemoryError.
    is_memory = isinstance(exception, MemoryError) or type(exception).__name__ == "OutOfMemoryError"
    error = (OutOfMemoryError if is_memory else InvalidError)(describe(exception))
    error.__cause__ = exception
    return error


def _share(comm: "_native.Comm", exception: Exception) -> None:
    """Raises `exception` on all ranks, unless they know of it or cannot be told."""
    is_known = isinstance(exception, (TimeoutError, CancelledError, PoisonedError, InternalError))
    if is_known or (isinstance(exception, Error) and exception.agreed):
        return
    try:
        comm.refuse(as_error(exception))
    except Error as shared:
        if shared.agreed:
            raise shared from (None if isinstance(exception, Error) else exception)


def collective(method: Callable[P, R]) -> Callable[P, R]:
    """Marks a call that all ranks make, whose first argument has a communicator as `_native`.

    If it raises on one rank, the others are in one of its collective steps. The exception takes that step's place.
    """

    @functools.wraps(method)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except Exception as exception:
            if arguments and hasattr(arguments[0], "_native"):
                _share(arguments[0]._native, exception)
            raise

    return wrapper
