"""Tells whether another thread may draw random numbers while a call runs.

If so, a draw cannot be undone: rewinding the generator would hand that thread's numbers out once more.
"""

import functools
import threading

PROGRESS_THREAD = "fastexec progress"
#: These start threads that only move data and text. Most programs have one, in a notebook or for a progress bar.
_MODULES_THAT_NEVER_DRAW = (
    *("tqdm.", "ipykernel.", "IPython.", "tensorboard."),
    *("multiprocessing.queues.", "torch.utils.data._utils.pin_memory."),
)


def has_other_threads() -> bool:
    return threading.active_count() > 1 and _count_that_may_draw(*threading.enumerate()) > 1


@functools.lru_cache(maxsize=1)  # a guard asks in each call
def _count_that_may_draw(*threads: threading.Thread) -> int:
    return sum(map(_may_draw, threads))


def _may_draw(thread: threading.Thread) -> bool:
    runs = getattr(thread, "_target", None) or type(thread)
    is_known = f"{getattr(runs, '__module__', '')}.".startswith(_MODULES_THAT_NEVER_DRAW)
    return not is_known and thread.name != PROGRESS_THREAD
