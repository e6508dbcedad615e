"""NumPy routines that make ops fast or accurate. They work on real arrays, and define no op."""
