"""Plans: making them in one process, and keeping them in files."""
