"""What a run is, and what its folder holds. Nothing here imports torch."""
