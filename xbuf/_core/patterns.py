"""The parser of `rearrange` patterns."""

import re
from functools import lru_cache
from typing import NamedTuple

from xbuf._core.errors import ShapeError


class Group(NamedTuple):
    """One axis on one side of a pattern: a bare name, or names in parentheses."""

    names: tuple[str, ...]
    label: str | None
    """The tag that the axis has or gets. A bare name is its own label, and so is a bare `...`."""


_GROUP = re.compile(r"\(\s*(?:(\w+)\s*:)?([^()]*)\)|([^\s()]+)|(\S)")


@lru_cache(maxsize=1024)
def parse(pattern: str) -> tuple[tuple[Group, ...], tuple[Group, ...]]:
    """Return the groups on the two sides of a pattern, which are checked to hold the same names."""
    sides = pattern.split("->")
    if len(sides) != 2:
        raise ShapeError(f"The pattern {pattern!r} needs one '->', as in 'a b -> b a'.")
    left, right = (_side(side, pattern) for side in sides)
    before, after = ({name for group in side for name in group.names} for side in (left, right))
    if before != after:
        raise ShapeError(
            f"The pattern {pattern!r} has {', '.join(sorted(before ^ after))} on one side only. "
            "rearrange keeps every element: use choose to drop an axis, and broadcast_to to add one."
        )
    if any("..." in group.names and group.label != "..." for group in left):
        raise ShapeError(f"The pattern {pattern!r} cannot split an axis into '...'. Name the parts.")
    return left, right


def _side(side: str, pattern: str) -> tuple[Group, ...]:
    groups, seen = [], set()
    for label, inside, bare, stray in _GROUP.findall(side):
        if stray:
            raise ShapeError(f"The pattern {pattern!r} has nested or unbalanced parentheses.")
        names = tuple(name for name in (bare or inside).split() if name != "1")
        for name in names:
            if name == "_" or not (name == "..." or name.isidentifier()):
                raise ShapeError(
                    f"{name!r} in the pattern {pattern!r} is not an axis name. "
                    "Name the axis, and give its size as a keyword."
                )
            if name in seen:
                raise ShapeError(f"The pattern {pattern!r} has {name!r} twice on one side.")
            seen.add(name)
        groups.append(Group(names, bare if bare and names else label or None))
    return tuple(groups)
