"""Leaves groups in order, when they are destroyed and when the program ends."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable

from roundel._native import TorchGroup
from roundel.torch import _futures, _gloo

# How many seconds a rank that leaves stays for its collectives and sends in flight.
_PATIENCE = 30.0

_groups: weakref.WeakSet[TorchGroup] = weakref.WeakSet()
_has_hook = False


def track(group: TorchGroup) -> None:
    """Has `group` left at exit."""
    global _has_hook
    _groups.add(group)
    if not _has_hook:
        _has_hook = True
        # A child of `multiprocessing` may end without running `atexit`.
        multiprocessing.util.Finalize(None, _at_child_exit, exitpriority=0)
        atexit.register(_at_exit)


def leave(groups: Iterable[TorchGroup]) -> None:
    """Leaves, and waits a while for the calls that other ranks need to see finished.

    A program that is failing does not wait, so that the others hear of it at once.
    """
    groups = list(groups)
    for group in groups:
        group.leave()
    deadline = time.monotonic() + (0 if _is_failing() else _PATIENCE)
    while time.monotonic() < deadline and not all(it.owes_nothing() for it in groups):
        time.sleep(0.001)


def _is_failing() -> bool:
    failure = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return (
        bool(failure.code) if isinstance(failure, SystemExit) else failure is not None
    )


def _at_child_exit() -> None:
    """Some versions of `multiprocessing` call this before they wait for the child's threads."""
    if _is_failing() or not _awaited_threads():
        _at_exit()
    else:
        # Some of those end only once this thread has gone on, as an executor's do.
        threading.Thread(
            target=_after_threads, name="roundel-exit", daemon=False
        ).start()


def _after_threads() -> None:
    while threads := _awaited_threads():
        threads[0].join()
    _at_exit()


def _awaited_threads() -> list[threading.Thread]:
    """The other threads that the interpreter's exit waits for."""
    others = [
        it for it in threading.enumerate() if it is not threading.current_thread()
    ]
    return [it for it in others if it.is_alive() and not it.daemon]


def _at_exit() -> None:
    if _has_hook:
        try:
            leave(_groups)
        finally:
            _forget_groups()
            _gloo.stop()
            _futures.stop(patience=5.0)


def _forget_groups() -> None:
    global _has_hook
    _groups.clear()
    _has_hook = False


os.register_at_fork(after_in_child=_forget_groups)
