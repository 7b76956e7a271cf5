"""The three ways to run a region: a lean callable, a native program, and torch.compile."""
