"""Results and exceptions that lead back to their owners are collected."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from core_support import until

import roundel


class Owner:
    held: Any

    def fail(self, *_: object) -> None:
        raise ValueError(self)

    def itself(self) -> "Owner":
        return self


def failed_step(runtime: roundel.Runtime, owner: Owner) -> Any:
    return runtime.devices[0].execute(owner.fail, outputs=[(2, "f4"), (2, "f4")])


def skipped_step(runtime: roundel.Runtime, owner: Owner) -> Any:
    return runtime.devices[0].execute(print, *failed_step(runtime, owner), donate=[0])


def resolved(_: roundel.Runtime, owner: Owner) -> Any:
    cell = roundel.Cell[Owner]()
    cell.set_result(owner)
    return cell


def ready(runtime: roundel.Runtime, owner: Owner) -> Any:
    return failed_step(runtime, owner)[0].ready()


WORK: dict[str, Callable[[roundel.Runtime, Owner], Any]] = {
    "failed task": lambda runtime, owner: runtime.spawn(owner.fail),
    "result of a task": lambda runtime, owner: runtime.spawn(owner.itself),
    "result of a cell": resolved,
    "step with no result": lambda runtime, owner: runtime.devices[0].execute(
        owner.fail
    ),
    "failed step": failed_step,
    "skipped step": skipped_step,
    "readiness": ready,
    "copy": lambda runtime, owner: failed_step(runtime, owner)[0].copy_to(
        runtime.devices[1]
    ),
}


def settle(held: Any) -> list[BaseException | None]:
    members = held if isinstance(held, tuple) else [held]
    cells = [it.ready() if isinstance(it, roundel.Buffer) else it for it in members]
    return [cell.exception() for cell in cells]


def collect(alive: Callable[[], object]) -> None:
    until(lambda: gc.collect() >= 0 and alive() is None)


@pytest.mark.parametrize("work", WORK)
def test_an_owner_is_collected(runtime: roundel.Runtime, work: str) -> None:
    owner = Owner()
    owner.held = WORK[work](runtime, owner)
    settle(owner.held)
    alive = weakref.ref(owner)
    del owner
    collect(alive)


def test_a_cell_that_is_its_own_result_is_freed() -> None:
    cell, member = roundel.Cell[Any](), np.zeros(1)
    cell.set_result((cell, member))
    alive = weakref.ref(member)
    del cell, member
    collect(alive)


def test_an_exception_lasts_while_any_result_has_it(runtime: roundel.Runtime) -> None:
    owner = Owner()
    owner.held, other = failed_step(runtime, owner)
    runtime.close()
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    assert other.ready().exception().__cause__.args == (alive(),)
    del other
    collect(alive)


def test_an_exception_outlasts_its_buffers_in_a_feed(runtime: roundel.Runtime) -> None:
    results, feed = failed_step(runtime, Owner()), roundel.Outfeed()
    feed.push(results[0])
    settle(results)
    del results
    gc.collect()
    with pytest.raises(roundel.Error) as raised:
        feed.pop()
    assert isinstance(raised.value.__cause__, ValueError)
