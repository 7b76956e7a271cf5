"""Turns one region into a compiled callable."""

from fastexec.compiler.compiled import Compiled, compile_region
from fastexec.compiler.region import CompileError, Region

__all__ = ["CompileError", "Compiled", "Region", "compile_region"]
