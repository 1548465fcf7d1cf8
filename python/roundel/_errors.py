"""The exceptions: one class for each kind of failure."""

import builtins
from collections.abc import Iterable


class Error(Exception):
    """The base of Roundel's exceptions. `ranks` are those that were missing, failed or disagreed."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(ranks)


class InvalidArgumentError(Error, ValueError):
    """An argument is wrong in itself, or past a stated limit."""


class InvalidStateError(Error):
    """The object cannot do that now: a deleted buffer, a key in use."""


class UnsupportedError(Error):
    """The request is well formed, but there is no such operation."""


class MismatchError(Error):
    """Parties that must agree did not."""


class TimeoutError(Error, builtins.TimeoutError):
    """A deadline passed."""


class CancelledError(Error):
    """The operation was called off, or a rank was interrupted in it."""


class ClosedError(Error):
    """The feed or runtime has been closed."""


class AbandonedError(Error):
    """A rank has left its group, or whoever was to produce the result went away."""


class PanicError(Error):
    """Rust code panicked."""


class OutOfMemoryError(Error, MemoryError):
    """Memory ran out, or a device's limit was reached."""


class OperatingSystemError(Error, OSError):
    """The operating system refused a request."""


class DeviceError(Error):
    """A GPU, or its driver, reported an error."""


# Tracebacks and pickles then have the public name.
for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "roundel"
