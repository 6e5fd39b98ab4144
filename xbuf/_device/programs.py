"""Views of device arrays: what to compute, and how the result is sharded.

On a mesh, every view states its result's sharding. Explicit axes need that, and Auto axes would
otherwise be free to replicate. An axis stays split for as long as it exists and divides.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, Sharding

from xbuf._core.dtypes import DType
from xbuf._core.rules import Key
from xbuf._device import arrays, sharding

Origins: TypeAlias = Sequence[int | None]
"""For each axis of a result, the axis of the input whose sharding it takes over."""
Op: TypeAlias = Callable[..., Any]

_ARGUMENT = "argument"
"""In a frozen key, an index that the program is given at run time, so that a loop over it compiles once."""


def index(array: Any, key: Key, shape: tuple[int, ...]) -> Any:
    positions = itertools.count()
    items = [(None if item is None else next(positions), item) for item in key[:-1]]
    frozen, arguments = _freeze(array, key)
    return _run(
        _get, frozen, shape, [at for at, item in items if not isinstance(item, int)], array, *arguments
    )


def assign(array: Any, key: Key, value: Any) -> Any:
    """Return the array with a region set to a value that broadcasts to it by position."""
    frozen, arguments = _freeze(array, key)
    return _run(_set, frozen, array.shape, range(array.ndim), array, value, *arguments)


def permute(array: Any, order: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    return array if order == tuple(range(array.ndim)) else _run(_transpose, order, shape, order, array)


def reshape(array: Any, shape: tuple[int, ...]) -> Any:
    # An axis of the result is split like the axis of the input that starts at the same element.
    starts = {math.prod(array.shape[:at]): at for at, size in enumerate(array.shape) if size > 1}
    origins = [starts.get(math.prod(shape[:at])) if size > 1 else None for at, size in enumerate(shape)]
    return array if shape == array.shape else _run(_reshape, shape, shape, origins, array)


def broadcast(array: Any, shape: tuple[int, ...]) -> Any:
    return array if shape == array.shape else _run(_broadcast, shape, shape, range(len(shape)), array)


def convert(array: Any, dtype: DType) -> Any:
    return array if dtype == array.dtype else _run(_convert, dtype, array.shape, range(array.ndim), array)


def bitcast(array: Any, dtype: DType, shape: tuple[int, ...]) -> Any:
    return _run(_bitcast, dtype, shape, range(len(shape)), array)


def _freeze(array: Any, key: Key) -> tuple[tuple[Any, ...], list[int]]:
    """Return a key that can be hashed, and the indices that were taken out of it."""
    traced = isinstance(array, jax.core.Tracer)
    split = iter(sharding.spec_of(() if traced else getattr(array.sharding, "spec", ()), array.ndim))
    frozen: list[Any] = []
    arguments = []
    for item in key[:-1]:
        # To serve an index that it does not know, XLA would gather a sharded axis.
        fixed = item is None or next(split) or traced
        if isinstance(item, int) and not fixed:
            arguments.append(item)
            frozen.append(_ARGUMENT)
        else:
            frozen.append((item.start, item.stop, item.step) if isinstance(item, slice) else item)
    return tuple(frozen), arguments


def _thaw(frozen: tuple[Any, ...], arguments: Sequence[Any]) -> tuple[Any, ...]:
    given = iter(arguments)
    return tuple(
        next(given) if item == _ARGUMENT else slice(*item) if isinstance(item, tuple) else item
        for item in frozen
    )


def _get(key: tuple[Any, ...], array: Any, *arguments: Any) -> Any:
    return array[_thaw(key, arguments)]


def _set(key: tuple[Any, ...], array: Any, value: Any, *arguments: Any) -> Any:
    return array.at[_thaw(key, arguments)].set(value)


def _transpose(order: tuple[int, ...], array: Any) -> Any:
    return array.transpose(order)


def _reshape(shape: tuple[int, ...], array: Any) -> Any:
    return array.reshape(shape)


def _broadcast(shape: tuple[int, ...], array: Any) -> Any:
    return jnp.broadcast_to(array, shape)


def _convert(dtype: DType, array: Any) -> Any:
    return array.astype(dtype)


def _bitcast(dtype: DType, array: Any) -> Any:
    return arrays.bitcast(array, dtype)


def _run(op: Op, option: Any, shape: tuple[int, ...], origins: Origins, array: Any, *others: Any) -> Any:
    """Return `op(option, array, *others)`, placed like `array`."""
    traced = any(isinstance(each, jax.core.Tracer) for each in (array, *others))
    placed = jax.typeof(array).sharding if traced else array.sharding
    if isinstance(placed, NamedSharding):
        spec = sharding.spec_of(placed.spec, array.ndim)
        kept = [() if at is None or 0 in shape else spec[at] for at in origins]
        kept = [
            () if size % sharding.ways(placed.mesh, axes) else axes
            for size, axes in zip(shape, kept, strict=True)
        ]
        placed = placed.update(spec=sharding.partition(kept))
    if traced:
        return _on_mesh(partial(op, option), placed)(array, *others)
    working = arrays.in_default_memory(placed)
    if working != placed:
        array = jax.device_put(array, arrays.in_default_memory(array.sharding))
    result = _program(op, option, working if array.committed else None)(array, *others)
    return result if working == placed else jax.device_put(result, placed)


@lru_cache(maxsize=1024)
def _program(op: Op, option: Any, placed: Sharding | None) -> Op:
    def exactly(*inputs: Any) -> Any:
        dtype = inputs[0].dtype
        if op in (_convert, _bitcast) or arrays.is_key(inputs[0]):
            return op(option, *inputs)
        bits = [
            arrays.bitcast(each, arrays.carrier(dtype)) if each.dtype == dtype else each for each in inputs
        ]
        return arrays.bitcast(op(option, *bits), dtype)

    return jax.jit(_on_mesh(exactly, placed), out_shardings=placed)


def _on_mesh(op: Op, placed: Sharding | None) -> Op:
    """Let XLA choose how to run an operation on Explicit axes, which refuse whatever cuts across shards."""
    if not (isinstance(placed, NamedSharding) and AxisType.Explicit in placed.mesh.axis_types):
        return op
    mesh = placed.mesh.abstract_mesh
    explicit = tuple(
        name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True) if kind == AxisType.Explicit
    )
    spec = [tuple(axis for axis in axes if axis in explicit) for axes in sharding.spec_of(placed.spec, 0)]

    def run(*inputs: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(op, axes=explicit, out_sharding=sharding.partition(spec))(*inputs)

    return run
