"""A solution cut into stages and micro-batches: its pieces and their schedule."""
