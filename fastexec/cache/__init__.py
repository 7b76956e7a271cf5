"""Keeps programs in memory and on disk."""
