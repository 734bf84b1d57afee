"""Scoring language models with lm-eval, and comparing the runs of any task."""
