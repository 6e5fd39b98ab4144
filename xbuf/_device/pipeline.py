"""From lazy nodes to JAX arrays, for devices with memory of their own.

Batches are read, already transposed and cast, into two slots of host memory in turn. While one is filled,
a thread for each device sends the other. A shard that is too large for a slot goes in chunks, which are
written into place on its device. Replicas are read and sent once, and copied from device to device.
"""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import SingleDeviceSharding

from xbuf._core import dtypes
from xbuf._core.dtypes import Array, DType
from xbuf._core.nest import Box, box_sizes
from xbuf._device import arrays, pinning
from xbuf._device.arrays import Device
from xbuf._device.batches import Batch, Part, make_batches
from xbuf._device.upload import Wanted
from xbuf._files.source import Source
from xbuf._host import memory
from xbuf._lazy.pieces import pull_box
from xbuf._lazy.schedule import BlockCache, Schedule


class Pipeline:
    """A planned upload through bounded staging."""

    def __init__(self, wanted: Sequence[Wanted], budget: int) -> None:
        self._wanted, self._cache = wanted, BlockCache()
        # The runtime may copy what is in flight into pinned memory of its own, so each slot counts twice.
        self._batches = make_batches(wanted, budget * 3 // 16)
        self._slots = [max((batch.nbytes for batch in self._batches[at::2]), default=0) for at in range(2)]
        self._schedules = [Schedule(self._pieces(batch), budget // 4, self._cache) for batch in self._batches]
        self.reads: Counter[Source] = Counter()
        for schedule in self._schedules:
            self.reads.update(schedule.reads)
        self.nbytes = sum(schedule.nbytes for schedule in self._schedules)
        self.staging = 2 * sum(self._slots) + max(
            (schedule.staging for schedule in self._schedules), default=0
        )

    def _pieces(self, batch: Batch) -> list[tuple[int, Any]]:
        nodes = [self._wanted[part.leaf].node for part in batch.parts]
        return [
            (out, piece) for out, part in enumerate(batch.parts) for piece in pull_box(nodes[out], part.box)
        ]

    def run(self, progress: Callable[[int], None]) -> list[jax.Array]:
        slots, sender = [_Slot(nbytes) for nbytes in self._slots], _Sender(self._wanted)
        outs: list[Array] = []
        try:
            for slot, batch, schedule in zip(
                itertools.cycle(slots), self._batches, self._schedules, strict=False
            ):
                slot.wait()
                outs[:] = [slot.bytes[place] for place in batch.places]
                schedule.run(outs, partial(self._name, batch), progress)
                slot.sent = sender.send(slot, batch.parts, outs)
            for slot in slots:
                slot.wait()
            return [sender.collect(number) for number in range(len(self._wanted))]
        finally:
            sender.close()
            self._cache.clear()
            outs.clear()
            for slot in slots:
                slot.release()

    def _name(self, batch: Batch, out: int) -> str:
        return self._wanted[batch.parts[out].leaf].name()


class _Slot:
    """Staging for one batch at a time."""

    def __init__(self, nbytes: int) -> None:
        self.bytes = memory.allocate(nbytes)
        self.sent: list[Future[list[jax.Array]]] = []
        self._lock, self._tried, self._pinned_on = threading.Lock(), False, None

    def pin(self, device: Device) -> None:
        with self._lock:
            if not self._tried and pinning.pin(self.bytes, device):
                self._pinned_on = device
            self._tried = True

    def wait(self) -> None:
        """Wait for the runtime to finish with the bytes, which it reads after `device_put` has returned."""
        jax.block_until_ready([future.result() for future in self.sent])
        self.sent = []

    def release(self) -> None:
        """Let go of the memory once nothing reads it, without making the caller wait for the driver."""
        sent, self.sent, block, device = self.sent, [], self.bytes, self._pinned_on

        def unpin() -> None:
            for future in sent:
                with suppress(Exception):
                    jax.block_until_ready(future.result())
            pinning.unpin(block, device)

        if device is not None:
            threading.Thread(target=unpin, name="xbuf").start()


class _Sender:
    """The device side of one run. Each shard is handled by the thread of one of its devices, in order."""

    def __init__(self, wanted: Sequence[Wanted]) -> None:
        self._wanted = wanted
        self._threads: dict[Device, ThreadPoolExecutor] = defaultdict(partial(ThreadPoolExecutor, 1, "xbuf"))
        self._growing: dict[tuple[int, Box], jax.Array] = {}
        self._done: dict[tuple[int, Device], jax.Array] = {}

    def send(self, slot: _Slot, parts: list[Part], staged: list[Array]) -> list[Future[list[jax.Array]]]:
        work: defaultdict[Device, list[tuple[Part, Array]]] = defaultdict(list)
        for part, data in zip(parts, staged, strict=True):
            leaf = self._wanted[part.leaf]
            # Replicated leaves take turns, so that every device's link is used.
            devices = leaf.shards[part.shard]
            work[devices[part.leaf % len(devices)]].append((part, leaf.node.view(data, part.box)))
        return [
            self._threads[device].submit(self._upload, slot, device, blocks)
            for device, blocks in work.items()
        ]

    def _upload(self, slot: _Slot, device: Device, blocks: list[tuple[Part, Array]]) -> list[jax.Array]:
        """Start the uploads, and return arrays that are ready once the staging is free."""
        slot.pin(device)
        with arrays.plainly():
            return [
                self._whole(device, *each) if each[0].box == each[0].shard else self._chunk(device, *each)
                for each in blocks
            ]

    def _whole(self, device: Device, part: Part, block: Array) -> jax.Array:
        shard = _put(block, self._placed(part, device))
        # A CPU device would go on using the staging.
        return self._finish(
            part, jax.device_put(shard, may_alias=False) if device.platform == "cpu" else shard
        )

    def _chunk(self, device: Device, part: Part, block: Array) -> jax.Array:
        key, placed, dtype = (part.leaf, part.shard), SingleDeviceSharding(device), block.dtype
        block = block.view(np.uint8 if dtypes.bits(dtype) < 8 else arrays.carrier(dtype))
        if key not in self._growing:
            self._growing[key] = arrays.zeros(box_sizes(part.shard), block.dtype, placed)
        start = [low - origin for (low, _), (origin, _) in zip(part.box, part.shard, strict=True)]
        self._growing[key], written = _write(self._growing[key], _put(block, placed), np.array(start))
        if all(high == end for (_, high), (_, end) in zip(part.box, part.shard, strict=True)):
            shard = _as_dtype(self._growing.pop(key), dtype)
            # Waiting keeps a second shard from being converted, with its temporary, at the same time.
            self._finish(part, jax.device_put(shard, self._placed(part, device))).block_until_ready()
        return written  # type: ignore[no-any-return]

    def _placed(self, part: Part, device: Device) -> SingleDeviceSharding:
        return SingleDeviceSharding(device, memory_kind=self._wanted[part.leaf].sharding.memory_kind)

    def _finish(self, part: Part, shard: Any) -> jax.Array:
        for device in self._wanted[part.leaf].shards[part.shard]:
            copy = shard if device in shard.devices() else jax.device_put(shard, self._placed(part, device))
            self._done[part.leaf, device] = copy
        return shard  # type: ignore[no-any-return]

    def collect(self, number: int) -> jax.Array:
        leaf = self._wanted[number]
        shards = [self._done.pop((number, device)) for devices in leaf.shards.values() for device in devices]
        return jax.make_array_from_single_device_arrays(
            leaf.node.shape, leaf.sharding, shards, dtype=leaf.node.dtype
        )

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)
        self._growing.clear()
        self._done.clear()


def _put(block: Array, placed: SingleDeviceSharding) -> jax.Array:
    return jax.make_array_from_callback(
        block.shape, placed, lambda _: block
    )  # A third of `device_put`'s cost.


@partial(jax.jit, donate_argnums=0)
def _write(shard: jax.Array, chunk: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Write a chunk in place. The shard is donated onward, so the second result is what can be waited for."""
    return lax.dynamic_update_slice(shard, chunk, list(start)), start.sum()


def _as_dtype(shard: Any, dtype: DType) -> jax.Array:
    """Give a shard that was put together from unsigned integers its own dtype."""
    if shard.dtype == dtype:
        return shard  # type: ignore[no-any-return]
    if shard.device.platform == "cpu":
        # XLA's bitcast takes a whole temporary there, where NumPy's is free.
        return _put(np.asarray(shard).view(dtype), shard.sharding)
    return (_reinterpret if dtypes.bits(dtype) >= 8 else _narrow)(shard, dtype)  # type: ignore[no-any-return]


_reinterpret = jax.jit(lax.bitcast_convert_type, static_argnums=1, donate_argnums=0)


@partial(jax.jit, static_argnums=1)
def _narrow(shard: jax.Array, dtype: DType) -> jax.Array:
    return lax.bitcast_convert_type(shard.astype(f"uint{dtypes.bits(dtype)}"), dtype)
