"""Measurements of speed. Run them from the repository's root, on an idle machine."""
