"""Reads a function's bytecode, and rewrites it so that the function can be entered and left in the middle."""
