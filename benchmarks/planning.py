"""Show that opening and planning take time in proportion to the number of tensors."""

import statistics
import tempfile
from functools import partial

import harness
import numpy as np
from safetensors.numpy import save_file

import xbuf

COUNTS, ROUNDS = (10_000, 100_000), 7
KEYS = "layers.{layer}.experts.{expert}.weight"
WAYS = {
    "a leaf for each tensor": xbuf.plan,
    "stacked into one leaf": lambda path: xbuf.plan(xbuf.open(path).stack(KEYS).transpose((0, 1, 3, 2))),
}


def main():
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{count}.safetensors" for count in COUNTS]
        for count, path in zip(COUNTS, paths, strict=True):
            keys = (KEYS.format(layer=n // 100, expert=n % 100) for n in range(count))
            save_file({key: np.zeros((8, 8), np.float32) for key in keys}, path)
        rows = []
        for name, way in WAYS.items():
            times = [
                [harness.measure(partial(way, path))[1]["seconds"] for path in paths] for _ in range(ROUNDS)
            ]
            few, many = map(statistics.median, zip(*times, strict=True))
            rows.append([name, f"{few:.3f} s", f"{many:.3f} s", f"{many / few:.1f}"])
    harness.print_table(["Open and plan", *(f"{count:,} tensors" for count in COUNTS), "Ratio"], rows)


if __name__ == "__main__":
    main()
