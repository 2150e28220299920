"""Our algorithms, looked up as in DomainBed."""

from dgproto_algo import catalog
from dgproto_algo.algorithm import Algorithm
from dgproto_algo.algorithm import algorithm_class as get_algorithm_class

ALGORITHMS = list(catalog.ALGORITHMS)

globals().update({name: get_algorithm_class(name) for name in ALGORITHMS})

__all__ = ["ALGORITHMS", "Algorithm", "get_algorithm_class", *ALGORITHMS]
