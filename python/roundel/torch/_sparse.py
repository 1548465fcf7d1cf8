"""All-reduce of a sparse COO tensor: every rank gathers all the entries, and adds them up."""

from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions
from torch.distributed import ReduceOp

from roundel import MismatchError, UnsupportedError
from roundel._native import TorchGroup, TorchTask
from roundel.torch._converted import Issued, refusing
from roundel.torch._errors import for_torch

# The bytes in which the ranks compare their tensors' types and shapes.
_DESCRIPTION = 248


@torch.no_grad()
def all_reduce(group: TorchGroup, size: int, tensor: Tensor, opts: Any) -> Issued:
    """Waits for the other ranks' sizes, even if the rest is asynchronous."""
    op = opts.reduceOp.op

    def all_gather(into: list[Tensor], of: Tensor, wait: bool) -> TorchTask | None:
        options = AllgatherOptions()
        options.timeout, options.asyncOp = opts.timeout, not wait
        return group.collective("all_gather", "lists", into, [of], options, True)

    with refusing(group, "all_reduce", opts):
        if op not in (ReduceOp.SUM, ReduceOp.AVG):
            raise UnsupportedError(
                f"a sparse tensor has no {op.name}, only SUM and AVG"
            )
        mine = tensor.coalesce()
        indices, values = mine.indices(), mine.values()
        text = f"{op.name} of {mine.dtype}{list(mine.shape)}"
        text += f" with {mine.sparse_dim()} sparse dimensions"
        header = len(values).to_bytes(8, "little") + text.encode().ljust(_DESCRIPTION)
        data = torch.cat([_as_bytes(indices), _as_bytes(values)])

    headers = [bytearray(8 + _DESCRIPTION) for _ in range(size)]
    mine_sent = _over(bytearray(header[: 8 + _DESCRIPTION]))
    all_gather([_over(it) for it in headers], mine_sent, wait=True)
    _check_agreement(group, [it[8:].decode().rstrip() for it in headers])

    counts = [int.from_bytes(it[:8], "little") for it in headers]
    index_bytes = mine.sparse_dim() * indices.itemsize
    entry_bytes = index_bytes + values.shape[1:].numel() * values.itemsize
    parts = [data.new_empty(count * entry_bytes) for count in counts]
    task = all_gather(parts, data, wait=not opts.asyncOp)

    @torch.no_grad()
    def then() -> None:
        def entries(count: int, part: Tensor) -> tuple[Tensor, Tensor]:
            where = part[: count * index_bytes].view(torch.int64)
            # A copy, because the values may need more alignment than they have here.
            what = part[count * index_bytes :].clone().view(values.dtype)
            return where.view(len(indices), count), what.view(count, *values.shape[1:])

        where, what = zip(*map(entries, counts, parts))
        total = torch.sparse_coo_tensor(
            torch.cat(where, 1), torch.cat(what), mine.shape, check_invariants=False
        ).coalesce()
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total / size if op == ReduceOp.AVG else total)

    return task, then


def _over(memory: bytearray) -> Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel()).copy_(tensor.flatten()).view(torch.uint8)


def _check_agreement(group: TorchGroup, asked: list[str]) -> None:
    if len(set(asked)) > 1:
        odd = [r for r, it in enumerate(asked) if 2 * asked.count(it) <= len(asked)]
        named = zip(group.members(), asked)
        lines = "; ".join(f"rank {r} asked for a sparse {it}" for r, it in named)
        error = MismatchError(f"the ranks disagree: {lines}", odd)
        raise for_torch(error, group.note())
