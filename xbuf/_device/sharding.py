"""From `mesh=` and `shard=` to a JAX sharding for each leaf."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
from jax.sharding import (
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    Sharding,
)

from xbuf._core.errors import ArgumentError, PlanError, printable, suggest
from xbuf._core.shape import Shape
from xbuf._device import trees
from xbuf._device.arrays import Device, first_device

if TYPE_CHECKING:
    from xbuf._device.platform import Platform

Shard: TypeAlias = Any
"""Rules by tag, "auto", a sharding or partition spec, a tree of those two, or `None`."""
Target: TypeAlias = "Platform | Device | Sharding | None"
Spec: TypeAlias = list[tuple[str, ...]]
"""The mesh axes that each axis of an array is split over."""

_MOST_LISTED = 20


class Leaf(NamedTuple):
    path: str
    shape: Shape
    sharding: Sharding | None = None
    """What the leaf has now, or what the model wants."""


def local(devices: Iterable[Device]) -> list[Device]:
    return [device for device in devices if device.process_index == device.client.process_index()]


def spans_processes(placed: Any) -> bool:
    """Return whether something is a sharding over the devices of several processes."""
    concrete = isinstance(placed, Sharding) and not isinstance(getattr(placed, "mesh", None), AbstractMesh)
    return concrete and len({device.process_index for device in placed.device_set}) > 1


def spec_of(spec: Any, ndim: int) -> Spec:
    axes = [
        (entry,) if isinstance(entry, str) else tuple(entry) if isinstance(entry, tuple | list) else ()
        for entry in spec
    ]
    return axes + [()] * (ndim - len(axes))


def partition(spec: Spec) -> PartitionSpec:
    entries = (axes[0] if len(axes) == 1 else axes or None for axes in spec)
    return PartitionSpec(*entries) if any(spec) else PartitionSpec()


def ways(mesh: Any, axes: Iterable[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def describe(sharding: Sharding, shape: Shape) -> str:
    """Say in a few words where an array is."""
    device = first_device(sharding)
    kind = "" if sharding.memory_kind == device.default_memory().kind else f" in {sharding.memory_kind}"
    if sharding.num_devices == 1:
        return f"{device.platform}:{device.id}{kind}"
    spec = enumerate(spec_of(getattr(sharding, "spec", ()), 0))
    splits = [f"{shape.tags[at] or f'axis {at}'} over {'*'.join(axes)}" for at, axes in spec if axes]
    how = "replicated" if sharding.is_fully_replicated else ", ".join(splits) or "sharded"
    return printable(f"{how} on {sharding.num_devices} {device.platform}s{kind}")


def current_mesh() -> Mesh | None:
    return None if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_mesh()


def place(
    leaves: Sequence[Leaf],
    platform: Platform | None,
    mesh: Mesh | None,
    shard: Shard,
    memory: str | None = None,
) -> list[Sharding]:
    """Return the sharding of each leaf, or one error for all that cannot have theirs."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ArgumentError(
            f"mesh must be a jax.sharding.Mesh, such as Platform.auto().mesh(model=-1), not {mesh!r}."
        )
    devices = platform.devices if platform else None
    given, mesh = mesh, mesh or _implied_mesh(leaves, devices, shard)
    if mesh:
        default: Sharding = NamedSharding(mesh, partition([]))
    else:
        chosen = getattr(jax.config, "jax_default_device", None)
        usual = local(devices or jax.devices(chosen if isinstance(chosen, str) else None))
        default = jax.sharding.make_single_device_sharding(
            chosen if hasattr(chosen, "id") and (not devices or chosen in usual) else usual[0]
        )

    wanted: list[Any]
    if shard is None:
        wanted = [_carried(leaf.sharding, given, devices) for leaf in leaves]
    elif isinstance(shard, str) and shard == "auto":
        wanted = [partition(_largest(leaf.shape, mesh)) for leaf in leaves]
    elif _are_rules(shard):
        wanted = _by_rules(leaves, shard, mesh)
    else:
        wanted = _by_path(leaves, shard)

    bound = {each: default if each is None else _bind(each, mesh) for each in set(wanted)}
    for key, sharding in bound.items():
        if devices and not sharding.device_set <= set(devices):
            raise PlanError(
                f"The mesh or sharding has devices that are not on {platform}. Make it with platform.mesh."
            )
        if memory is not None:
            bound[key] = _in_memory(sharding, memory)
    shardings = [bound[each] for each in wanted]
    _check_division(leaves, shardings)
    return shardings


def _implied_mesh(leaves: Sequence[Leaf], devices: list[Device] | None, shard: Shard) -> Mesh | None:
    """Return the current mesh, or for `shard` the leaves' own, or for "auto" one of all devices."""
    found = [
        current_mesh(),
        *(getattr(leaf.sharding, "mesh", None) for leaf in (leaves if shard is not None else ())),
    ]
    for mesh in found:
        if isinstance(mesh, Mesh) and (not devices or mesh.devices.flat[0] in devices):
            return mesh
    if isinstance(shard, str) and shard == "auto":
        devices = devices or jax.devices()
        return jax.make_mesh((len(devices),), ("model",), axis_types=(AxisType.Auto,), devices=devices)
    return None


def _carried(sharding: Sharding | None, mesh: Mesh | None, devices: list[Device] | None) -> Any:
    """Return what is left of a leaf's own sharding where the caller names a mesh or a platform."""
    if isinstance(sharding, NamedSharding):
        if sharding.mesh.empty:
            return None
        if not isinstance(sharding.mesh, Mesh) or (mesh and mesh != sharding.mesh):
            return sharding.spec if any(sharding.spec) else None
    elif sharding is None or mesh:
        return None
    return sharding if not devices or sharding.device_set <= set(devices) else None


def _bind(wanted: Sharding | PartitionSpec, mesh: Mesh | None) -> Sharding:
    if isinstance(wanted, NamedSharding) and not isinstance(wanted.mesh, Mesh):
        wanted = wanted.spec
    if isinstance(wanted, Sharding):
        return wanted
    mesh = _check_axes([axis for axes in spec_of(wanted, 0) for axis in axes], mesh)
    return NamedSharding(mesh, wanted)


def _check_axes(axes: list[str], mesh: Mesh | None) -> Mesh:
    if mesh is None:
        example = f"{axes[0] if axes else 'model'}=-1"
        raise PlanError(
            f"Sharding needs a mesh. Pass mesh=xbuf.Platform.auto().mesh({example}), or use jax.set_mesh."
        )
    for axis in axes:
        if axis not in mesh.shape or axes.count(axis) > 1:
            problem = "is named twice" if axis in mesh.shape else "does not exist"
            raise PlanError(f"The mesh axis {axis!r} {problem}. The mesh has {', '.join(mesh.axis_names)}.")
    return mesh


def _in_memory(sharding: Sharding, memory: str) -> Sharding:
    kinds = [each.kind for each in first_device(sharding).addressable_memories()]
    if memory not in kinds:
        raise PlanError(
            f"These devices have no memory of the kind {memory!r}. Choose from {', '.join(kinds)}."
        )
    return sharding.with_memory_kind(memory)


def _largest(shape: Shape, mesh: Any) -> Spec:
    """Give each mesh axis to the largest axis that still divides."""
    spec: Spec = [()] * shape.ndim
    for name in mesh.axis_names:
        fitting = [at for at, size in enumerate(shape) if size and size % ways(mesh, (*spec[at], name)) == 0]
        if fitting:
            spec[max(fitting, key=shape.__getitem__)] += (name,)
    return spec


def _are_rules(shard: Shard) -> bool:
    def names_axes(value: Any) -> bool:
        if isinstance(value, tuple | list) and not isinstance(value, PartitionSpec):
            return all(isinstance(axis, str) for axis in value)
        return value is None or isinstance(value, str)

    return isinstance(shard, Mapping) and all(map(names_axes, shard.values()))


def _by_rules(
    leaves: Sequence[Leaf], rules: Mapping[str | int, Any], mesh: Mesh | None
) -> list[PartitionSpec | None]:
    wanted = dict(zip(rules, spec_of(rules.values(), 0), strict=True))
    for axes in filter(None, wanted.values()):
        _check_axes(list(axes), mesh)
    specs, matched = {}, set()
    for tags in {leaf.shape.tags for leaf in leaves}:
        spec: Spec = [()] * len(tags)
        for tag, axes in wanted.items():
            if tag in tags or (isinstance(tag, int) and -len(tags) <= tag < len(tags)):
                matched.add(tag)
                at = tags.index(tag) if isinstance(tag, str) else tag
                spec[at] += tuple(axis for axis in axes if not any(axis in taken for taken in spec))
        specs[tags] = partition(spec) if any(spec) else None
    for tag in wanted.keys() - matched:
        known = sorted({each for tags in specs for each in tags if each})
        advice = (
            f"The tags are {', '.join(known)}."
            if known
            else "Tag the axes with with_tags, or use shard='auto'."
        )
        raise PlanError(
            f"The shard rule for {tag!r} matches no leaf. {printable(advice)}{suggest(str(tag), known)}"
        )
    return [specs[leaf.shape.tags] for leaf in leaves]


def _by_path(leaves: Sequence[Leaf], tree: Any) -> list[Sharding | PartitionSpec | None]:
    """Give each leaf the sharding at its path in a tree, or at the nearest path above it."""
    flat = trees.flatten(tree, lambda node: node is None or isinstance(node, PartitionSpec))
    given = {path: getattr(each, "_array", each) for path, each in zip(flat.paths, flat.leaves, strict=True)}
    for path, each in given.items():
        if not (each is None or isinstance(each, Sharding | PartitionSpec)):
            raise ArgumentError(
                f"shard has {each!r}{f' at {path!r}' if path else ''}. It takes rules such as "
                "{'embed': 'model'}, 'auto', a sharding, or a tree of shardings."
            )
    wanted, idle = [], {path for path, each in given.items() if path and each is not None}
    for leaf in leaves:
        path = leaf.path
        while path and path not in given:
            path = path.rpartition(".")[0]
        idle.discard(path)
        wanted.append(given.get(path))
    if idle:
        near = suggest(min(idle), [leaf.path for leaf in leaves])
        raise PlanError(f"The sharding at {min(idle)!r} matches no leaf.{near}")
    return wanted


def _check_division(leaves: Sequence[Leaf], shardings: Sequence[Sharding]) -> None:
    lines, failed, over = [], set(), {}
    for leaf, sharding in zip(leaves, shardings, strict=True):
        if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
            continue
        spec = spec_of(sharding.spec, leaf.shape.ndim)
        if len(spec) > leaf.shape.ndim:
            raise PlanError(f"{leaf.path!r} has {leaf.shape}, which is too few axes for {sharding.spec}.")
        for at, (size, axes) in enumerate(zip(leaf.shape, spec, strict=True)):
            if size % (count := ways(sharding.mesh, axes)):
                failed.add(leaf.path)
                over.update({axis: sharding.mesh.shape[axis] for axis in axes})
                *some, last = (str(n) for n in range(1, max(16, 2 * count) + 1) if size % n == 0)
                lines.append(
                    f"  {printable(leaf.path)}  {leaf.shape._describe(at)}  divides over "
                    f"{', '.join(some) + ' or ' if some else ''}{last} device{'s' * bool(some)}; "
                    f"the next size that fits is {size + -size % count}"
                )
    if lines:
        more = [f"  and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
        raise PlanError(
            f"{len(failed)} of {len(leaves)} parameters cannot be sharded over "
            f"{', '.join(f'{axis}={size}' for axis, size in over.items())}:\n"
            + "\n".join(lines[:_MOST_LISTED] + more)
            + "\nShard another axis, or grow these with pad() or repeat(). "
            "Grouped query and key-value heads must keep their ratio."
        )
