"""Meshes, the layouts of tensors on them, and the paths between layouts."""
