"""The backend: torch's names for the calls, over the extension's group."""

import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from roundel import Error, InvalidArgumentError
from roundel._native import TorchGroup
from roundel.torch import _converted, _ending, _float8, _meeting, _sparse
from roundel.torch._converted import Form, Operand
from roundel.torch._errors import for_torch
from roundel.torch._work import Work

Tensors = list[Tensor]

# Torch 2.14's debugging wrapper holds only the C++ half of a backend.
_in_use: set["Backend"] = set()


def create(group: Any) -> "Backend":
    """Makes this rank's part of the group that torch describes."""
    rank, members, timeout = (
        group.group_rank,
        group.global_ranks_in_group,
        group.timeout,
    )
    seconds = timeout.total_seconds()
    # The default group alone has no list of members.
    world = of_group(dist.distributed_c10d._get_default_group()) if members else None
    if isinstance(world, Backend):
        native = world._native.group(members, group.group_id, seconds)
        return Backend(native, rank, timeout, world._native)
    members = members or range(group.group_size)
    native, spans_hosts = _meeting.join(group.store, rank, members, seconds)
    backend = Backend(native, rank, timeout, None)
    if spans_hosts:
        # The store may go with rank 0, which must stay until the others have read it.
        backend.monitored_barrier(c10d.BarrierOptions())
    return backend


def of_group(group: dist.ProcessGroup) -> c10d.Backend | None:
    """The backend that `group` has for CPU tensors."""
    cpu = torch.device("cpu")
    if cpu not in group._device_types:
        return None
    backend = group._get_backend(cpu)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around it.
    return getattr(backend, "wrapped_pg", backend)


class Backend(c10d.Backend):
    """One rank of a group. `world` is the default group, if this one was made from it."""

    supports_splitting = True
    # In torch 2.14, reading one of these that is only inherited overflows the stack.
    supports_coalescing = supports_shrinking = supports_time_estimate = False
    supports_reconfigure = supports_window = False

    def __init__(
        self,
        native: TorchGroup,
        rank: int,
        timeout: timedelta,
        world: TorchGroup | None,
    ) -> None:
        super().__init__(rank, len(native.members()))
        self._native, self._world = native, world
        self._options = c10d.Backend.Options("roundel", timeout)
        self._batch: list[Work] | None = None
        _ending.track(native)
        _in_use.add(self)

    def _issue(
        self, name: str, form: Form, outputs: Tensors, inputs: Tensors | None, opts: Any
    ) -> Work | None:
        task = self._native.collective(name, form, outputs, inputs, opts)
        if task is None:
            return None
        if task is NotImplemented:
            return self._issue_converted(name, form, outputs, inputs, opts)
        return self._hand_out(Work(task, outputs))

    def _issue_converted(
        self, name: str, form: Form, outputs: Tensors, inputs: Tensors | None, opts: Any
    ) -> Work | None:
        call = (self._native, name, form, outputs, inputs, opts)
        if name == "all_reduce" and len(outputs) == 1 and outputs[0].is_sparse:
            task, then = _sparse.all_reduce(self._native, self.size(), outputs[0], opts)
        elif "reduce" in name:
            receives = name != "reduce" or opts.rootRank == self.rank()
            task, then = _converted.reduce(*call, receives=receives)
        else:
            task, then = _converted.move(*call)
        if task is not None:
            return self._hand_out(Work(task, outputs, then))
        if then is not None:
            then()
        return None

    def _hand_out(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _expect_one(self, name: str, lists: list[Any], opts: Any) -> None:
        """Torch's lists have an entry for each device of a process, and here there is one."""
        if len(lists) > 1:
            cause = InvalidArgumentError(f"expected one tensor, found {len(lists)}")
            self._native.refuse(name, opts, cause)

    def _inner(self, name: str, lists: list[Tensors], opts: Any) -> Tensors:
        self._expect_one(name, lists, opts)
        return lists[0] if lists else []

    # Collectives.

    def barrier(self, opts: Any) -> Work | None:
        return self._issue("barrier", "whole", [], [], opts)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every barrier is monitored, and names all the ranks that are missing."""
        blocking = c10d.BarrierOptions()
        blocking.timeout, blocking.asyncOp = opts.timeout, False
        self._issue("barrier", "whole", [], [], blocking)

    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        self._expect_one("all_reduce", tensors, opts)
        return self._issue("all_reduce", "whole", tensors, None, opts)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._issue("all_reduce", "whole", tensors, None, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        self._expect_one("reduce", tensors, opts)
        return self._issue("reduce", "whole", tensors, None, opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        self._expect_one("broadcast", tensors, opts)
        if tensors and tensors[0].dtype is torch.uint8:
            tensors = [_float8.as_given(tensors[0], sys._getframe().f_back)]
        return self._issue("broadcast", "whole", tensors, None, opts)

    def allgather(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any
    ) -> Work | None:
        blocks = self._inner("all_gather", outputs, opts)
        return self._issue("all_gather", "lists", blocks, inputs, opts)

    def all_gather_single(
        self, output: Tensor, input: Tensor, opts: Any
    ) -> Work | None:
        return self._issue("all_gather", "whole", [output], [input], opts)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any
    ) -> Work | None:
        blocks = [tensor for of_one_rank in outputs for tensor in of_one_rank]
        return self._issue("all_gather", "nested", blocks, inputs, opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Work | None:
        return self._issue("all_gather", "whole", outputs, inputs, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        blocks = self._inner("gather", outputs, opts)
        return self._issue("gather", "lists", blocks, inputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._issue("gather", "whole", [output], [input], opts)

    def scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any
    ) -> Work | None:
        blocks = self._inner("scatter", inputs, opts)
        return self._issue("scatter", "lists", outputs, blocks, opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any
    ) -> Work | None:
        blocks = self._inner("reduce_scatter", inputs, opts)
        return self._issue("reduce_scatter", "lists", outputs, blocks, opts)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, opts: Any
    ) -> Work | None:
        return self._issue("reduce_scatter", "whole", [output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Work | None:
        return self._issue("reduce_scatter", "whole", outputs, inputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        return self._issue("all_to_all", "lists", outputs, inputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        received: list[int],
        sent: list[int],
        opts: Any,
    ) -> Work | None:
        return self._issue("all_to_all", (received, sent), [output], [input], opts)

    # Sends and receives.

    def send(self, tensors: Tensors, destination: int, tag: int) -> Work:
        task = self._native.send(_message(tensors), destination, tag)
        return self._hand_out(Work(task, tensors))

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        task = self._native.receive(_message(tensors), source, tag)
        return self._hand_out(Work(task, tensors))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def start_coalescing(self) -> None:
        """Calls start as they come. All that is joined is their handles."""
        self._batch = []

    def end_coalescing(self) -> Work | None:
        works, self._batch = self._batch, None
        return Work._of_all(works) if works else None

    # The group.

    def getBackendName(self) -> str:
        return "roundel"

    @property
    def options(self) -> c10d.Backend.Options:
        return self._options

    def split(self, store: c10d.Store, ranks: list[int], opts: Any) -> "Backend | None":
        if self.rank() not in ranks:
            return None
        rank, parent = ranks.index(self.rank()), self._native
        if self._world is not None:
            # A group is aborted with the one that it was made from, which torch does not expect.
            members = parent.members()
            parent, ranks = self._world, [members[it] for it in ranks]
        native = parent.group(ranks, opts.group_name, opts._timeout.total_seconds())
        return Backend(native, rank, opts._timeout, self._world)

    def set_timeout(self, timeout: timedelta) -> None:
        self._native.set_timeout(timeout.total_seconds())
        self._options._timeout = timeout

    def abort(self) -> None:
        _in_use.discard(self)
        self._native.abort()

    def shutdown(self) -> None:
        _in_use.discard(self)
        _ending.leave([self._native])

    def _get_sequence_number_for_group(self) -> int:
        return self._native.collectives()

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""


def _message(tensors: Tensors) -> Operand:
    try:
        if len(tensors) != 1:
            raise InvalidArgumentError(f"expected one tensor, found {len(tensors)}")
        return _converted.movable(tensors[0])
    except Error as error:
        raise for_torch(error) from None
