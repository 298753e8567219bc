"""The blocks as users call them: on process groups, finding the sizes of shards and checking their input."""
