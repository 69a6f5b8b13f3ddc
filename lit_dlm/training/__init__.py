"""The optimiser, the count of steps, and run folders."""
