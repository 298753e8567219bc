"""A solution cut into stages and micro-batches: its pieces, their timetable, and their time and memory."""
