"""The graph that every pass reads and writes, and the tracer that makes small ones."""
