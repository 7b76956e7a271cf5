"""What a trace depends on, as records. The fast check and the reason for a miss both come from them."""
