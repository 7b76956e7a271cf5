"""Turns a trace into the fastest callable that is known to be right."""
