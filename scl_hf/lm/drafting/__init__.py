"""Giving a language model a drafter: its examples, its trainer and task, and the stage after a fine-tune."""
