"""Pickles of jitted functions and modules name `fastexec.jitting.make_jitted`."""

from fastexec.api.jitting import make_jitted

make_jitted.__module__ = __name__
