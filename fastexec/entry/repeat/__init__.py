"""Joins the segments of a rolled loop and the Python between them to a Repeat, which makes many trips in one call."""
