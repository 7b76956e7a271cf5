"""The native library: its sources, its build and its loading."""
