"""What users ask for: train, audit, predict, list suspects and ensemble."""
