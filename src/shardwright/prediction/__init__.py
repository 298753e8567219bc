"""A step's time and memory: any solution is lowered to a schedule of actions, which one simulator plays."""
