"""The ranks of a job: joining them, keeping them in step, and the settings of their processes."""
