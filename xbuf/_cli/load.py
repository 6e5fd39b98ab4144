"""`xbuf load`."""

import re
import resource
import sys
import time
from typing import Annotated, Any

import typer

import xbuf
from xbuf._cli import output
from xbuf._cli.arguments import Dtype, Source
from xbuf._core.units import format_bytes


def load(
    source: Source,
    platform: Annotated[
        str | None,
        typer.Option(
            "--platform", metavar="NAME", help="cpu, gpu, cuda, rocm or tpu. By default, the best here."
        ),
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(
            "--shard", metavar="AXIS", help="Split over all devices along a tag, a position, or 'auto'."
        ),
    ] = None,
    dtype: Dtype = None,
) -> None:
    """Load a checkpoint onto devices, and report time and memory."""
    checkpoint = xbuf.open(source)
    target = xbuf.Platform.auto() if platform is None else xbuf.Platform(platform)
    mesh = None if shard is None else target.mesh(model=-1)
    plan_load = xbuf.plan  # Its import is not part of the time.
    start = time.perf_counter()
    plan = plan_load(checkpoint, platform=target, mesh=mesh, shard=_rules(shard), dtype=dtype)
    arrays = plan.run()
    seconds = time.perf_counter() - start

    devices = output.count(mesh.size if mesh else 1, f"{target.name} device")
    rows = [
        ("read", f"{format_bytes(plan.bytes_to_read)}, at {plan.bytes_to_read / seconds / 1e9:.3g} GB/s"),
        ("per device", format_bytes(plan.bytes_per_device)),
        ("staging", format_bytes(plan.staging)),
        ("host peak", format_bytes(_resident_peak())),
    ]
    if peaks := [use.peak for use in target.memory() if use.peak is not None]:
        rows.append(("device peak", format_bytes(max(peaks))))
    output.say(f"Loaded {output.count(len(arrays), 'tensor')} onto {devices} in {seconds:.2f} s.")
    output.table(rows, colours=["cyan"])


def _rules(shard: str | None) -> Any:
    if shard is None or shard == "auto":
        return shard
    return {int(shard) if re.fullmatch(r"-?\d+", shard) else shard: "model"}


def _resident_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
