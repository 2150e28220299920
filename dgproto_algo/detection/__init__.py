"""Find wrong labels from features alone. ``docs/cleaning.md`` explains the method."""

from dgproto_algo.detection.verdict import Verdict, judge

__all__ = ["Verdict", "judge"]
