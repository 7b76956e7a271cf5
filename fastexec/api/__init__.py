"""The ways in: jit, the backends, the recipe and explain."""
