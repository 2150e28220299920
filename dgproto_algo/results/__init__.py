"""Run files, model selection, tables and plots. Nothing here imports torch."""
