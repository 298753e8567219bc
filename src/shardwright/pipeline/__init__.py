"""A solution cut into stages and micro-batches: its pieces, their schedule, and their time and memory."""
