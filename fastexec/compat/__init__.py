"""Every private name of torch and Thunder that fastexec uses, and each repair with its reason."""
