"""Everything that runs on the ranks of a job."""
