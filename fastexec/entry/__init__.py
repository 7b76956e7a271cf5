"""The way of a call: the look-up, the guards, and what happens on a miss."""
