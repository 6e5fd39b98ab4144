"""Pytrees as leaves with dotted paths, whatever the containers."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from xbuf._core.buffer import AnyBuffer
from xbuf._core.errors import PlanError


class Flat(NamedTuple):
    paths: list[str]
    leaves: list[Any]
    rebuild: Callable[[list[Any]], Any]
    """Return the same tree around other leaves."""

    def replacing(self, new: Mapping[str, Any]) -> Any:
        """Return the tree with other leaves at some paths."""
        return self.rebuild([new.get(path, old) for path, old in zip(self.paths, self.leaves, strict=True)])


def flatten(tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Flat:
    """Take a tree apart. Buffers are leaves, a `Checkpoint` is a dict, and Flax's `.value` is left out of paths."""
    nnx = sys.modules.get("flax.nnx")
    graphs = (nnx.Pytree,) if nnx else ()
    if nnx and isinstance(tree, graphs):
        # As a pytree, a module would come back with its shared variables untied.
        graph, state = nnx.split(tree)
        flat = flatten(state, is_leaf)
        return flat._replace(rebuild=lambda leaves: nnx.merge(graph, flat.rebuild(leaves)))

    meta = sys.modules.get("flax.core.meta")
    boxes = (*([nnx.Variable] if nnx else []), *([meta.AxisMetadata] if meta else []))
    found, structure = jax.tree.flatten_with_path(
        tree, lambda node: isinstance(node, (AnyBuffer, *graphs, *boxes)) or is_leaf(node)
    )
    paths: list[str] = []
    leaves: list[Any] = []
    nested: list[tuple[int, Flat]] = []
    for keys, leaf in found:
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        if isinstance(leaf, boxes):
            (value,), box = jax.tree.flatten(leaf, lambda node, outer=leaf: node is not outer)  # type: ignore[misc]
            inner = _boxed(flatten(value, is_leaf), box)
        elif isinstance(leaf, graphs):
            inner = flatten(leaf, is_leaf)
        elif isinstance(leaf, Mapping):
            inner = flatten(dict(leaf), is_leaf)
        else:
            paths.append(path)
            leaves.append(leaf)
            continue
        nested.append((len(leaves), inner))
        paths += [".".join(filter(None, (path, rest))) for rest in inner.paths]
        leaves += inner.leaves
    if len(set(paths)) < len(paths):
        [(twice, _)] = Counter(paths).most_common(1)
        raise PlanError(f"Two leaves of the tree have the dotted path {twice!r}. Rename one of them.")

    def rebuild(new: list[Any]) -> Any:
        new = list(new)
        for start, inner in reversed(nested):
            stop = start + len(inner.paths)
            new[start:stop] = [inner.rebuild(new[start:stop])]
        return jax.tree.unflatten(structure, new)

    return Flat(paths, leaves, rebuild)


def _boxed(flat: Flat, box: Any) -> Flat:
    return flat._replace(rebuild=lambda leaves: jax.tree.unflatten(box, [flat.rebuild(leaves)]))
