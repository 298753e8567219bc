"""From a graph and its strategies to the scheduled forward and backward of one rank."""
