"""The `torch.distributed` backend named "roundel".

Torch finds the backend by itself, so a program imports this only for `empty`.
"""

from roundel import _torch_entry

_torch_entry.check_torch()
_torch_entry.register()

from roundel.torch._heap import empty

__all__ = ["empty"]
