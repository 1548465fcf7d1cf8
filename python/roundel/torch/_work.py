"""The handle of an asynchronous call."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from roundel._native import TorchTask
from roundel.torch import _futures, _older


class Work(dist.Work):
    """Torch's view of a task. `then` is a last step that needs the interpreter.

    Dropping it withdraws a receive that has no message yet, unless its future keeps it alive.
    """

    def __init__(
        self,
        task: TorchTask,
        results: list[torch.Tensor],
        then: Callable[[], object] | None = None,
    ) -> None:
        super().__init__()
        self._task, self._results, self._then = task, results, then
        self._future: Future[Any] | None = None
        self._key = 0
        if then is not None:
            self._lock = threading.Lock()
            # The results must arrive even if nobody waits for them.
            self._make_future()

    @classmethod
    def _of_all(cls, works: list["Work"]) -> "Work":
        """Ends when all have."""
        results = [tensor for work in works for tensor in work._results]
        task = TorchTask.of_all([work._task for work in works])
        steps = [work._finish for work in works if work._then is not None]
        return cls(
            task,
            results,
            (lambda: [step(reads=False) for step in steps]) if steps else None,
        )

    def _finish(
        self, timeout: float | None = None, reads: bool = True
    ) -> list[torch.Tensor]:
        self._task.wait(timeout, reads)
        if self._then is not None:
            with self._lock:
                if self._then is not None:
                    self._then()
                    self._then = None
        return self._results

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Waits for the call, or raises its error. After `timeout` the call goes on."""
        self._finish(timeout.total_seconds() if timeout else None)
        if self._future is not None:
            _futures.hurry(self._key)
        return True

    def is_completed(self) -> bool:
        """Whether the call has ended, well or not."""
        done = self._task.is_done()
        if done and self._future is not None:
            _futures.hurry(self._key)
        return done and (self._then is None or self._make_future().done())

    def result(self) -> list[torch.Tensor]:
        """Waits for the call, and gives its output tensors."""
        return self._finish()

    def source_rank(self) -> int:
        """Waits for a receive, and gives its sender's rank in the group."""
        source = self._task.wait()
        if source is None:
            raise RuntimeError("only a receive has a source rank")
        return source

    def get_future(self) -> Future[Any]:
        """A future for the output tensors."""
        self._task.count_as_read()
        return self._make_future()

    def _make_future(self) -> Future[Any]:
        _older.reveal(self)
        if self._future is None:
            self._future, self._key = _futures.after(
                self._task, lambda: self._finish(reads=False)
            )
        return self._future
