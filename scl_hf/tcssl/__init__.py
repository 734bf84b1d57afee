"""Time-consistent semi-supervised image classification."""
