"""A linear head on frozen features, and how far to trust it. ``docs/trust.md`` has the method."""
