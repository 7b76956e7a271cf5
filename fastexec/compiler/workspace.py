"""Places buffers in one block of memory, so that those never alive together share bytes."""

import bisect
from collections.abc import Collection, Sequence

from fastexec.compiler.steps import Buffer, Step

ALIGNMENT = 64


def last_uses(steps: Sequence[Step]) -> dict[Buffer, int]:
    """Return the position of the last step that uses each buffer, in the order of first use."""
    return {buffer: position for position, step in enumerate(steps) for buffer in step.buffers}


def plan_workspace(steps: Sequence[Step], private: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Return an offset for each of the `private` buffers, and the size of the block that holds them."""
    last_use = last_uses(steps)
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int]] = []  # the start and the end of each live buffer, in order
    size = 0
    for position, step in enumerate(steps):
        used = [buffer for buffer in dict.fromkeys(step.buffers) if buffer in private]
        for buffer in sorted((buffer for buffer in used if buffer not in offsets), key=_padded, reverse=True):
            start = offsets[buffer] = _first_gap(taken, _padded(buffer))
            bisect.insort(taken, (start, start + _padded(buffer)))
            size = max(size, start + _padded(buffer))
        for buffer in used:
            if last_use[buffer] == position:
                taken.remove((offsets[buffer], offsets[buffer] + _padded(buffer)))
    return offsets, size


def _padded(buffer: Buffer) -> int:
    return -(-buffer.bytes // ALIGNMENT) * ALIGNMENT


def _first_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    free_from = 0
    for start, end in taken:
        if start - free_from >= size:
            break
        free_from = end
    return free_from
