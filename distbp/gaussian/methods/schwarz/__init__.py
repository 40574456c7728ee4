"""The asynchronous multilevel method: overlapping regions, and a coarse problem that joins them."""
