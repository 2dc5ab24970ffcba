"""Slash-separated paths, which name a leaf in checkpoints, freezing, summaries and errors."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax

type PyTree = Any


def path_name(path: jax.tree_util.KeyPath) -> str:
    """Join a JAX key path with slashes, as in `"head/kernel"`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[str, Any]]:
    """List each leaf with its path, in JAX's order.

    >>> named_leaves({"head": {"kernel": 1, "bias": 2}})
    [('head/bias', 2), ('head/kernel', 1)]
    """
    return [(path_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)]


def nodes_of(tree: PyTree, kind: Any) -> list[tuple[str, Any]]:
    """List the nodes of a type with their paths, also those that lie inside one another."""
    found = []

    def note(path: jax.tree_util.KeyPath, node: Any) -> bool:
        if isinstance(node, kind):
            found.append((path_name(path), node))
        return False

    jax.tree.leaves_with_path(tree, note, is_leaf_takes_path=True)
    return found


def map_named(
    fn: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: Callable[[Any], bool] | None = None
) -> PyTree:
    """Like `jax.tree.map`, with each leaf's path as the first argument."""
    return jax.tree.map_with_path(lambda path, *leaves: fn(path_name(path), *leaves), tree, *rest, is_leaf=is_leaf)


def select(tree: PyTree, patterns: str | Iterable[str]) -> set[str]:
    """Return the paths of the leaves that match a shell-style pattern, or lie under a path that does.

    A pattern that starts with `!` takes its matches out again. A pattern that matches nothing is an error.

    >>> sorted(select({"body": {"kernel": 1, "bias": 2}, "head": {"kernel": 3}}, ["*", "!head"]))
    ['body/bias', 'body/kernel']
    """
    paths = [path for path, _ in named_leaves(tree)]
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    selected = set(paths) if patterns and patterns[0].startswith("!") else set()
    for pattern in patterns:
        glob = pattern.removeprefix("!").rstrip("/")
        matches = {path for path in paths if fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*")}
        if not matches:
            shown = ", ".join(paths[:8]) + (", ..." if len(paths) > 8 else "")
            raise ValueError(f"The pattern {pattern!r} matches nothing. The paths are {shown}.")
        selected = selected - matches if pattern.startswith("!") else selected | matches
    return selected


def outermost(paths: Iterable[str], patterns: str | Iterable[str]) -> list[str]:
    """Return, in their order, the outermost of `paths` that each pattern matches, but for those that `!` takes out.

    >>> outermost(["a", "a/b", "a/c", "d"], ["*", "a/*", "!a/c"])
    ['a', 'a/b', 'd']
    """
    tree, patterns = dict.fromkeys(paths, 0), [patterns] if isinstance(patterns, str) else list(patterns)
    each = [select(tree, pattern) for pattern in patterns if not pattern.startswith("!")] or [set(tree)]
    left = select(tree, patterns)
    return [
        path
        for path in tree
        if path in left and any(path in own and path.rpartition("/")[0] not in own for own in each)
    ]


def joined(path: str, name: str) -> str:
    """Return the path of `name` within `path`, which is empty at the root."""
    return f"{path}/{name}" if path else name


def is_under(path: str, outer: str) -> bool:
    """Tell whether `path` is `outer` or lies within it."""
    return f"{path}/".startswith(f"{outer}/")


def pick(params: dict[str, Any], patterns: str | Iterable[str]) -> dict[str, Any]:
    """Return the part of nested dicts that `select` names, as to save adapters alone.

    >>> pick({"body": {"kernel": 1, "lora_a": 2}, "head": {"kernel": 3}}, "*/lora_*")
    {'body': {'lora_a': 2}}
    """
    if not isinstance(params, dict):
        raise TypeError(f"Expected params as a dict but got a {type(params).__name__}. Pass state.params.")
    chosen = select(params, patterns)

    def pruned(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        return {name: pruned(child) for name, child in node.items() if jax.tree.leaves(child)}

    return pruned(map_named(lambda path, leaf: leaf if path in chosen else None, params))


@jax.tree_util.register_pytree_node_class
class FrozenBuffers(dict[str, Any]):
    """Marks the buffers of a frozen layer: it must use them as in inference, and return them unchanged."""

    def tree_flatten(self) -> tuple[tuple[dict[str, Any]], None]:
        return (dict(self),), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[dict[str, Any]]) -> "FrozenBuffers":
        return cls(children[0])
