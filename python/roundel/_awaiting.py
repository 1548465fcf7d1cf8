"""Awaiting a cell under asyncio."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from roundel._native import Cell

_T = TypeVar("_T")


class _Wakeup(asyncio.Future[None]):
    """`Task.cancel` cancels the task's future at once, but the task itself runs only later."""

    def __init__(self, on_cancel: Callable[[], None]) -> None:
        super().__init__()
        self._on_cancel = on_cancel

    def cancel(self, msg: Any = None) -> bool:
        self._on_cancel()
        return super().cancel(msg)

    def wake(self) -> None:
        if not self.done():
            self.set_result(None)


async def wait(cell: Cell[_T]) -> _T:
    """Cancelling the task withdraws a receive, and leaves any other cell as it was."""
    if not cell.done():
        loop, receive = asyncio.get_running_loop(), cell._await_receive()
        wakeup = _Wakeup(receive.withdraw if receive is not None else lambda: None)

        def wake(_: Cell[_T]) -> None:
            # The loop may have closed meanwhile.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(wakeup.wake)

        cell.add_done_callback(wake)
        try:
            await wakeup
        except asyncio.CancelledError:
            if receive is not None:
                receive.withdraw()
            raise
        finally:
            if receive is not None:
                receive.end()
    return cell.result()
