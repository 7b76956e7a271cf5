"""The two executors: regions of a Thunder trace, the link to autograd, and other executors."""
