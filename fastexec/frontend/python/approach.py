"""The choices that a trace has to make before it knows whether they fit. If one does not, the call is traced again."""

from typing import NamedTuple


class Approach(NamedTuple):
    """Each default is the usual way, and is given up at most once for a call."""

    #: Whether `x[i]` may be a copy if `i` changes.
    copies_items: bool = True
    #: The positions of the calls that must take a view all the same.
    viewed_items: tuple[int, ...] = ()
    #: Whether the hooks that the function registers are traced. If not, Python registers them.
    follows_hooks: bool = True
    #: Whether such hooks are taken to leave the gradient as it is. They then come after the pass, and may branch.
    hooks_only_watch: bool = False
    #: The autograd Functions whose forward joins the trace in any case, so that it may branch.
    functions_in_line: frozenset[type] = frozenset()
