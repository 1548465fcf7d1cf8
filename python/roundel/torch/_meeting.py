"""How the ranks of a group find each other through torch's store, if they have no group yet."""

import math
import os
import time
from collections.abc import Callable, Sequence

from torch._C._distributed_c10d import PrefixStore, Store

from roundel import Error, TimeoutError
from roundel._native import TorchGroup, TorchWire
from roundel.torch._errors import for_torch
from roundel.torch._gloo import Carrier

_NAME_BYTES = 16


def join(
    store: Store, rank: int, members: Sequence[int], timeout: float
) -> tuple[TorchGroup, bool]:
    """Makes a group of the global ranks `members`, and says whether it spans hosts."""
    size, note = len(members), ""
    if list(members) != list(range(size)):
        note = f" (the ranks named, from 0, are the global ranks {list(members)})"
    try:
        meeting = Meeting(store, rank, size, timeout)
    except Error as error:
        raise for_torch(error, note) from None
    group = TorchGroup(meeting, note)
    if meeting.carrier is not None:
        meeting.carrier.start(group.remote_ranks())
    return group, meeting.carrier is not None


class Meeting:
    """What the extension needs to join: a way to exchange a few bytes, and one between hosts.

    A store may still hold the keys of a destroyed group or of an earlier attempt. So rank 0
    makes up a name for the meeting, and each of the others trusts a name only when something
    that it has just made up comes back under it.

    Waits poll, because a store's own cannot be interrupted and does not say who is missing.
    """

    # Ranks with different labels count as different hosts. This is for tests.
    host_label = 0

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self._store, self.rank, self.size = store, rank, size
        self.timeout, self._deadline = timeout, time.monotonic() + timeout
        self._round = 0
        self.carrier: Carrier | None = None
        mine = os.urandom(_NAME_BYTES)
        self._name = mine if rank == 0 else b""
        if rank == 0:
            self._set("roundel", mine)
            self.all_gather(mine)
        else:
            self._wait(lambda: self._is_admitted(mine))
            self._round += 1

    def all_gather(self, mine: bytes) -> bytes:
        """Every rank's bytes, joined in rank order."""
        store, result = self._store, self._key(0)
        if self.rank == 0:
            keys = [self._key(rank) for rank in range(1, self.size)]
            if keys:
                self._wait(lambda: store.check(keys))
            everyone = b"".join([mine, *map(store.get, keys)])
            self._set(result, everyone)
        else:
            self._set(self._key(self.rank), mine)
            self._wait(lambda: store.check([result]))
            everyone = store.get(result)
        self._round += 1
        return everyone

    def connect(self, wire: TorchWire) -> None:
        """Called only if the ranks turn out to be on several hosts."""
        store = PrefixStore(f"roundel/{self._name.hex()}/gloo", self._store)
        try:
            self.carrier = Carrier(wire, store, self.rank, self.size, self.timeout)
        except BaseException:
            # The others may wait inside Gloo until its timeout, so this rank must not wait for them.
            self._deadline = -math.inf
            raise

    def _key(self, rank: int) -> str:
        return f"roundel/{self._name.hex()}/{self._round}/{rank}"

    def _set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]

    def _is_admitted(self, mine: bytes) -> bool:
        store = self._store
        if not store.check(["roundel"]):
            return False
        if (name := store.get("roundel")) != self._name:
            self._name = name
            self._set(self._key(self.rank), mine)
        return store.check([self._key(0)]) and mine in store.get(self._key(0))

    def _wait(self, is_over: Callable[[], bool]) -> None:
        # A large job must not flood the store.
        pause, longest = 1e-4, min(max(0.01, self.size * 1e-4), 1.0)
        while not is_over():
            if time.monotonic() > self._deadline:
                raise self._timed_out()
            time.sleep(pause)
            pause = min(2 * pause, longest)

    def _timed_out(self) -> TimeoutError:
        others = range(1, self.size) if self._name else []
        missing = [r for r in others if not self._store.check([self._key(r)])] or [0]
        names = ", ".join(f"rank {rank}" for rank in missing)
        return TimeoutError(
            f"timed out: rank {self.rank} of {self.size} has waited "
            f"{self.timeout:g} s for {names} to make the process group",
            missing,
        )
