"""The built-in runner: its loop, evaluation, resuming and devices."""
