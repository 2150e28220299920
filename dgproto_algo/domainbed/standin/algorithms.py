"""Our algorithms, looked up as in DomainBed."""

from dgproto_algo.algorithms.base import Algorithm
from dgproto_algo.spec import catalog
from dgproto_algo.spec.registry import algorithm_class as get_algorithm_class

ALGORITHMS = list(catalog.ALGORITHMS)

globals().update({name: get_algorithm_class(name) for name in ALGORITHMS})

__all__ = ["ALGORITHMS", "Algorithm", "get_algorithm_class", *ALGORITHMS]
