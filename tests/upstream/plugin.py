"""A pytest plugin that adds the executor named by FASTEXEC_ADD to every `thunder.jit` of Thunder's own tests."""

import functools
import os

import fastexec  # noqa: F401  (repairs Thunder's import, for the stock run too)

import thunder


def add_executor(jit, name):
    @functools.wraps(jit)
    def jit_with_ours(fn, /, **options):
        listed = options.pop("executors", None)
        executors = list(thunder.get_default_executors() if listed is None else listed)
        ours = thunder.get_executor(name)
        return jit(fn, executors=executors if ours in executors else [ours, *executors], **options)

    return jit_with_ours


if os.environ.get("FASTEXEC_ADD"):
    thunder.jit = add_executor(thunder.jit, os.environ["FASTEXEC_ADD"])
