"""Names for the leaves of a tree, which are the same in every process that has such a tree.

JAX's own description will not do: it prints a node's static data, which may hold an address or
differ from rank to rank. These have only the types of the nodes and their keys.
"""

import hashlib
import re
from typing import Any

import jax

# Every call hashes its label, so a longer outline ends in a digest of the whole.
_LONGEST = 120


def of_leaves(tree: object) -> list[str]:
    """A label for each leaf. That of a bare array is empty, as it is outside JAX."""
    if jax.tree_util.all_leaves([tree]):
        return [""]
    outline = _outline(tree)
    if len(outline) > _LONGEST:
        digest = hashlib.blake2b(outline.encode(), digest_size=8).hexdigest()
        outline = f"{outline[: _LONGEST - len(digest)]}... ({digest})"
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    return [f"leaf {_keys(path)} of {outline}" for path in paths]


def _outline(node: object) -> str:
    """Such as `dict(['a'], ['b']: list([0], [1]))`."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda it: it is not node)
    parts = [
        _keys(path) + ("" if jax.tree_util.all_leaves([it]) else f": {_outline(it)}")
        for path, it in children
    ]
    return f"{type(node).__name__}({', '.join(parts)})"


def _keys(path: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+>", ">", jax.tree_util.keystr(path))
