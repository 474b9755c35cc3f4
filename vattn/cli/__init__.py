"""The `vattn` command. `main.py` lists its subcommands."""
