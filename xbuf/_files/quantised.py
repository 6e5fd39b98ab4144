"""GGUF's quantised tensors as float32. The `gguf` package does the arithmetic, and only reading needs it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xbuf._core.errors import FormatError
from xbuf._files.catalog import Entry
from xbuf._files.decoding import Decoded, unreadable
from xbuf._files.faults import quote
from xbuf._files.source import Source


class Block(NamedTuple):
    name: str
    elements: int
    nbytes: int
    halves: tuple[int, ...] | None = None
    """Where the 16-bit fields are that a big-endian file swaps; `None` if llama.cpp defines no swap."""


BLOCKS = {
    2: Block("Q4_0", 32, 18, (0,)),
    3: Block("Q4_1", 32, 20),
    6: Block("Q5_0", 32, 22),
    7: Block("Q5_1", 32, 24),
    8: Block("Q8_0", 32, 34, (0,)),
    10: Block("Q2_K", 256, 84),
    11: Block("Q3_K", 256, 110),
    12: Block("Q4_K", 256, 144, (0, 2)),
    13: Block("Q5_K", 256, 176),
    14: Block("Q6_K", 256, 210, (208,)),
    15: Block("Q8_K", 256, 292),
    16: Block("IQ2_XXS", 256, 66),
    17: Block("IQ2_XS", 256, 74),
    18: Block("IQ3_XXS", 256, 98),
    19: Block("IQ1_S", 256, 50),
    20: Block("IQ4_NL", 32, 18),
    21: Block("IQ3_S", 256, 110),
    22: Block("IQ2_S", 256, 82),
    23: Block("IQ4_XS", 256, 136),
    29: Block("IQ1_M", 256, 56),
    34: Block("TQ1_0", 256, 54),
    35: Block("TQ2_0", 256, 66),
    39: Block("MXFP4", 32, 17, ()),
    40: Block("NVFP4", 64, 36, ()),
    41: Block("Q1_0", 128, 18),
}


def dequantised(
    source: Source, key: str, shape: tuple[int, ...], kind: int, offset: int, length: int, big: bool
) -> Entry:
    block = BLOCKS[kind]
    halves = block.halves if big else ()
    if halves is None:
        reason = f"is big-endian {block.name}, whose layout is not defined. Use a little-endian file."
        return unreadable(source, key, shape, np.float32, reason)
    return Entry(_Dequantised(source, offset, length, key, kind, halves), 0, shape, np.dtype(np.float32))


class _Dequantised(Decoded):
    def __init__(
        self, inner: Source, offset: int, length: int, key: str, kind: int, halves: tuple[int, ...]
    ) -> None:
        self._block, self._key, self._kind, self._halves = BLOCKS[kind], key, kind, halves
        super().__init__(inner, offset, length, self._block.nbytes, 4 * self._block.elements, self._floats)

    def prepare(self, nbytes: int) -> None:
        # Only trying shows whether the installed package knows the type.
        self._floats(np.zeros((1, self._block.nbytes), np.uint8))
        super().prepare(nbytes)

    def _floats(self, blocks: NDArray[np.uint8]) -> NDArray[Any]:
        try:
            from gguf.constants import GGMLQuantizationType
            from gguf.quants import dequantize
        except ImportError as error:
            raise self._refusal("takes the gguf package to read. Run `pip install 'xbuf[gguf]'`.") from error
        for at in self._halves:
            blocks[:, [at, at + 1]] = blocks[:, [at + 1, at]]
        try:
            # One long row, since the package makes a call for every 16 rows.
            with np.errstate(all="ignore"):
                return dequantize(blocks.reshape(-1), GGMLQuantizationType(self._kind))
        except (ValueError, NotImplementedError) as error:
            reason = "the installed gguf package cannot read. Upgrade it, or use another quantisation."
            raise self._refusal(reason) from error

    def _refusal(self, reason: str) -> FormatError:
        return FormatError(f"Tensor {quote(self._key)} of {self.name} is {self._block.name}, which {reason}")
