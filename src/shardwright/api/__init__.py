"""The functions that users call to shard a model and to check it."""
