"""One page of curves and comparisons, for the runs of any task."""
