"""The built-in runner: its loop, evaluation, weight averaging and checkpoints."""
