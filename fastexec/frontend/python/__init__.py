"""Traces Python code with Thunder's interpreter, noting all that it reads from outside and all that it writes."""
