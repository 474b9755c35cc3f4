"""The `vattn` command: one file for each subcommand."""
