"""Training, for any task."""
