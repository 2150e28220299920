"""Find wrong labels and outliers. ``docs/cleaning.md`` has the equations."""

from dgproto_algo.detection.flags import REVISION, Flags, detect

__all__ = ["REVISION", "Flags", "detect"]
