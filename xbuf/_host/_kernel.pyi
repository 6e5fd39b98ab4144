from collections.abc import Sequence

from xbuf._core.dtypes import Array

def run(
    fd: int, scratch: Array, outs: Sequence[Array], forms: Array, steps: Array, stream: bool, /
) -> int: ...
