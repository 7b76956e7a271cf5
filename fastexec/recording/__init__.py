"""Records calls of torch, run on fake tensors, as a Thunder trace."""
