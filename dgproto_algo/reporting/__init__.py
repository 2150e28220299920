"""Model selection, tables and plots. Nothing here imports torch."""
