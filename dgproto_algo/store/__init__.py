"""What a run's folder holds, whichever release wrote it. Only ``tensors`` imports torch."""
