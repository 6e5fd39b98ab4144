import mmap
import sys

import numpy as np
import pytest

from xbuf._host import memory

SIZES = [0, 1, 100, 40_000, 3 << 20, 70_001, 5 << 20]


def test_blocks_are_aligned_and_apart():
    blocks = memory.allocate_many(SIZES) + [memory.allocate(size) for size in SIZES]
    for number, block in enumerate(blocks):
        block[:] = number
    assert [block.size for block in blocks] == SIZES * 2
    assert all(memory.address(block) % 64 == 0 for block in blocks if block.size)
    assert all((block == number).all() for number, block in enumerate(blocks))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux clears the pages at once")
def test_a_block_is_given_back_with_its_last_view_and_no_sooner():
    first, second = memory.allocate_many([3 << 20, 3 << 20])
    first[:], second[:] = 1, 2
    mapping, view = first.base.obj, np.ndarray((4,), np.uint32, first[8:])
    start = memory.address(first) - memory.address(np.frombuffer(mapping, np.uint8))
    assert isinstance(mapping, mmap.mmap)
    del first
    assert mapping[start] == 1 and (view == 0x01010101).all()
    del view
    assert mapping[start] == 0 and (second == 2).all()
