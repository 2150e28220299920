"""The ``dgproto`` command, one file for each subcommand."""
