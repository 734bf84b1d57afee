"""Tasks other than the language model, one folder each."""
