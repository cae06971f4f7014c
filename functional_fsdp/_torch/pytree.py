"""PyTorch's pytrees, which have no public name, with a `tree_flatten` of our own.

PyTorch's leaves a reference cycle behind at each call, which adds up in a loop that turns the garbage collector off.
"""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree

PyTree = Any  # Nested containers, with anything for leaves. No static type describes it.
TreeSpec = _pytree.TreeSpec
IsLeaf = Callable[[PyTree], bool] | None
GetAttrKey = _pytree.GetAttrKey
MappingKey = _pytree.MappingKey
keystr = _pytree.keystr
register_pytree_node = _pytree.register_pytree_node
tree_leaves = _pytree.tree_leaves
tree_unflatten = _pytree.tree_unflatten
_LEAF = _pytree.tree_structure(0)


def tree_flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], _pytree.TreeSpec]:
    leaves: list[object] = []
    return leaves, _flatten(tree, is_leaf, leaves)


def tree_structure(tree: PyTree, is_leaf: IsLeaf = None) -> _pytree.TreeSpec:
    return _flatten(tree, is_leaf, [])


def tree_flatten_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[tuple[Any, Any]], _pytree.TreeSpec]:
    return _pytree.tree_leaves_with_path(tree, is_leaf), tree_structure(tree, is_leaf)


def tree_map(func: Callable[..., object], tree: PyTree, *rest: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    leaves, structure = tree_flatten(tree, is_leaf)
    return structure.unflatten(map(func, leaves, *map(structure.flatten_up_to, rest)))


def tree_map_only(cls: type, func: Callable[..., object], tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    return tree_map(lambda leaf: func(leaf) if isinstance(leaf, cls) else leaf, tree, is_leaf=is_leaf)


def _flatten(node: PyTree, is_leaf: IsLeaf, leaves: list[object]) -> _pytree.TreeSpec:
    if _pytree.tree_is_leaf(node, is_leaf):
        leaves.append(node)
        return _LEAF
    kind = _pytree._get_node_type(node)
    children, context = _pytree.SUPPORTED_NODES[kind].flatten_fn(node)
    return _pytree.TreeSpec(kind, context, [_flatten(child, is_leaf, leaves) for child in children])
