"""The two front ends, each of which turns a call into a trace."""
