"""`din-parallel queue`: many trainings, each on a device of its own, advanced in turns."""
