"""Grids of runs: the paper's as data files, their planning, and the launchers that run them."""
