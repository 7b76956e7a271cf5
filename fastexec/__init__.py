"""Lightning Thunder executors that remove the host overhead of small PyTorch programs."""
