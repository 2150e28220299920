"""Our own grids and their runs, and the scripts of ``make docs``. Not installed."""
