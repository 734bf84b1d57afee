"""The `scl` command: one file a subcommand."""
