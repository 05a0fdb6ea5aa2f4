"""The `xpunorm` command: one module for each subcommand, with `add_arguments` and `run`."""
