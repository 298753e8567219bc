"""State in files: checkpoints, exports, and the values that a sharded model starts from."""
