"""What a trace leaves, as data that an entry runs and that the disk cache keeps. Nothing here imports Thunder."""
