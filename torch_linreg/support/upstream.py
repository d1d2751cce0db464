"""Walk autograd's graph back from a result, for the gradient checker and for `train`."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .compat import leaf_of

Node = Any  # a grad_fn, or a leaf tensor


def upstream(nodes: Iterable[Node]) -> set[Node]:
    """These, and all that a backward pass from them reaches."""
    seen, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            edges = () if isinstance(node, Tensor) else node.next_functions
            pending += [_leaf_or_itself(earlier) for earlier, _ in edges]
    return seen


def _leaf_or_itself(node: Node) -> Node:
    leaf = leaf_of(node)
    return node if leaf is None else leaf
