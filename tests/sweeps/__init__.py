"""Broad comparisons with eager. `make sweep` runs all of them, and test_sweeps.py a seeded share."""
