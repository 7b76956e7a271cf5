"""Turns a region into compiled code, and remembers the result."""
