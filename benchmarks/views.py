"""What a view costs, beside NumPy and xarray. Prints one Markdown table.

    python benchmarks/views.py

Contenders take turns, and each one's fastest turn counts, so that noise on the machine spares none of them.
"""

import timeit

import numpy as np
import xarray

from xbuf import HostBuffer

ROUNDS = 25
TURN_SECONDS = 0.002


def race(*statements, names):
    """Return the seconds that each statement takes."""
    timers = [timeit.Timer(statement, globals=names) for statement in statements]
    calls = [max(1, int(TURN_SECONDS / min(timer.repeat(3, 1)))) for timer in timers]
    turns = [[timer.timeit(n) / n for timer, n in zip(timers, calls, strict=True)] for _ in range(ROUNDS)]
    return np.min(turns, axis=0)


def duration(seconds):
    unit, scale = ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def row(what, ours, rival, theirs, target):
    ratio = f"{theirs / ours:.1f}x as fast" if theirs > ours else f"{ours / theirs:.1f}x the time"
    print(f"| {what} | {duration(ours)} | {rival} | {duration(theirs)} | {ratio} | {target} |")


def views():
    array, tags = np.zeros((32, 64, 128), "float32"), ("layer", "head", "dim")
    names = {"a": array, "x": HostBuffer(array, tags), "d": xarray.DataArray(array, dims=tags)}
    for statements in [
        ("x.choose(head=3)", "a[:, 3]", "d.isel(head=3)"),
        ("x.choose(layer=1, dim=3)", "a[1, :, 3]", "d.isel(layer=1, dim=3)"),
        ("x.slice(head=(8, 24))", "a[:, 8:24]", "d.isel(head=slice(8, 24))"),
        ("x.slice(head=slice(8, 24))", "a[:, 8:24]", "d.isel(head=slice(8, 24))"),
        ("x.transpose('dim layer head')", "a.transpose(2, 0, 1)", "d.transpose('dim', 'layer', 'head')"),
    ]:
        ours, numpy, labelled = race(*statements, names=names)
        row(f"`{statements[0]}`", ours, "xarray", labelled, "10x as fast")
        row(f"`{statements[0]}`", ours, "NumPy", numpy, "within 10x the time")


def transposed_copy():
    array = np.random.default_rng(0).integers(0, 1 << 16, (8192, 2048), "uint16").view("bfloat16")
    ours, numpy = race("x.T.copy()", "a.T.copy()", names={"a": array, "x": HostBuffer(array)})
    row("`x.T.copy()`, 8192 by 2048 bfloat16", ours, "NumPy", numpy, "5x as fast")


def chosen_part():
    shapes = {"part": {"embed": 1 << 18}, **{f"of{n}": {"layer": n, "embed": 1 << 18} for n in (4, 512)}}
    names = {name: HostBuffer.full(shape, 1) for name, shape in shapes.items()}
    alone, *chosen = race(
        "part.to_device().wait()",
        "of4.choose(layer=2).to_device().wait()",
        "of512.choose(layer=2).to_device().wait()",
        names=names,
    )
    for layers, seconds in zip((4, 512), chosen, strict=True):
        row(f"`choose` 1 MiB of {layers}, `to_device`", seconds, "that MiB alone", alone, "the same")


if __name__ == "__main__":
    print("| Operation | xbuf | Beside | Its time | Ratio | Target |\n|---|--:|---|--:|--:|---|")
    views()
    transposed_copy()
    chosen_part()
