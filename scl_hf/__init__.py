"""Consistency fine-tuning for the Hugging Face Trainer."""
