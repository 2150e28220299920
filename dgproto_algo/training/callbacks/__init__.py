"""What our runner does beside training: checkpoints, weight averages, cleaning and logs."""
