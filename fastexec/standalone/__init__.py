"""Runs exported files without torch: the C library, and its Python front."""
