"""Awaiting a cell under asyncio."""

import asyncio
from contextlib import suppress
from typing import TypeVar

from roundel._native import Cell

_T = TypeVar("_T")


async def wait(cell: Cell[_T]) -> _T:
    """Cancelling the task withdraws a receive, and leaves any other cell as it was."""
    if not cell.done():
        loop, resolved = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: Cell[_T]) -> None:
            # The loop may have closed meanwhile.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(resolved.set)

        cell.add_done_callback(wake)
        receive = cell._await_receive()
        try:
            await resolved.wait()
        except asyncio.CancelledError:
            if receive is not None and not cell.cancel():
                # The message has come or is coming, and it is now the next receive's.
                while not cell.done():
                    with suppress(asyncio.CancelledError):
                        await resolved.wait()
                receive.give_back()
            raise
        finally:
            if receive is not None:
                receive.end()
    return cell.result()
