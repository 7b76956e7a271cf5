"""The ATen-level graph, and the recording of torch's calls on fake tensors that fills it."""
