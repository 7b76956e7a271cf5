"""Keeps the links of one stage. If its sizes are symbols, one link as a rule serves them all.

A derivative may assume more of the sizes than its forward pass does, or need their very values. A call that no link
admits therefore gets a new one: with symbols if that works, and else for just its sizes.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch

from fastexec.compat import torch_state
from fastexec.errors import FallbackError
from fastexec.state import entered
from fastexec.thunder.builder import Listing
from fastexec.thunder.derivatives import unwatched
from fastexec.thunder.link import Link, Stage
from fastexec.thunder.pass_recorder import MOST_SIZES_KEPT, Example, Sizes
from fastexec.thunder.settings import Settings

logger = logging.getLogger("fastexec")

#: After a stage has been recorded this often, new sizes are left to autograd.
MOST_RECORDINGS = 32
_TOO_OFTEN = (
    "torch's autograd records each operation for new sizes, because the backward pass had to be recorded again for "
    f"{MOST_RECORDINGS} of them"
)


class Links:
    """`function` runs the stage. The first link is made at once, for `sizes`, and raises if there can be none."""

    def __init__(self, stage: Stage, sizes: Sizes, settings: Settings, listing: Listing) -> None:
        self._stage, self._settings, self._listing = stage, settings, listing
        self._backends = torch_state.dispatch_settings()
        self._recordings = 0
        self._takes_symbols = bool(sizes)
        self._links = [self._best_link(sizes)]
        self._functions: dict[Sizes, Callable[..., Any]] = {}
        self.function = self._sized_function(len(sizes)) if sizes else self._links[0].function

    def _sized_function(self, count: int) -> Callable[..., Any]:
        functions, miss = self._functions, self._miss

        def forward_pass(*given: Any) -> Any:
            sizes = given[-count:]
            return (functions.get(sizes) or miss(sizes))(*given)

        return forward_pass

    def _miss(self, sizes: Sizes) -> Callable[..., Any]:
        if len(self._functions) >= MOST_SIZES_KEPT:
            self._functions.clear()
        function = self._functions[sizes] = self._function_for(sizes)
        return function

    def _function_for(self, sizes: Sizes) -> Callable[..., Any]:
        if self._recordings >= MOST_RECORDINGS:
            self._settings.report_slow_path(_TOO_OFTEN, "pad the inputs to a few sizes")
            return self._links[0].unlinked
        if link := next((each for each in self._links if each.conditions.admit(sizes)), None):
            return link.function
        try:
            with self._settings.stage("building callables"):
                self._links.append(link := self._best_link(sizes))
        except (Warning, FallbackError):  # as the user has asked
            raise
        except Exception as error:  # the calls themselves will run right, or raise eager's error
            logger.debug("not traced at the dispatcher", exc_info=True)
            cause = f"torch's autograd records each operation for some sizes, because {error!s:.200}"
            self._settings.report_slow_path(cause, "pad the inputs to a few sizes")
            return self._links[0].unlinked
        return link.function

    def _best_link(self, sizes: Sizes) -> Link:
        if self._takes_symbols:
            try:
                return self._link(Example(sizes))
            except (Warning, FallbackError):
                raise
            except Exception:  # if the symbols are not to blame, it comes again below
                logger.debug("not traced at the dispatcher with symbols", exc_info=True)
                self._takes_symbols = False
        return self._link(Example(sizes, is_fixed=True))

    def _link(self, example: Example) -> Link:
        """A backward pass may ask for this, so it restores all that the forward pass has run under."""
        self._recordings += 1
        ambient = self._stage.ambient
        with (
            torch_state.without_function_modes(),
            torch_state.using_dispatch_settings(self._backends),
            torch.inference_mode(ambient.inference),
            entered(ambient),
            unwatched(),
        ):
            return Link(self._stage, example, self._settings, self._listing, self._link)
