"""ProtoCollab (Kuo, Yang and Hsu, BMVC 2022). Equation numbers are the paper's."""

from dgproto_algo.algorithms.protocollab.algorithm import ProtoCollab

__all__ = ["ProtoCollab"]
