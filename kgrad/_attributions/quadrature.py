"""Gauss-Legendre points and weights on [0, 1], in time and memory linear in their number."""

import functools

import numpy as np

# NumPy solves an eigenvalue problem, whose cost is cubic.
_MAX_EXACT = 256


@functools.lru_cache(8)
def gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    if count <= _MAX_EXACT:
        nodes, weights = np.polynomial.legendre.leggauss(count)
        return (nodes + 1) / 2, weights / 2
    # The nodes are symmetric, and a weight is the rate at which the node moves with its number.
    numbers = np.arange(1, (count + 1) // 2 + 1, dtype="float64")
    nodes = _node(numbers, count)
    weights = (_node(numbers + 1e-3, count) - _node(numbers - 1e-3, count)) / 2e-3
    mirrored = slice(count // 2 - 1, None, -1)
    weights = np.concatenate([weights, weights[mirrored]])
    return np.concatenate([nodes, 1 - nodes[mirrored]]), weights / weights.sum()


def _node(number: np.ndarray, count: int) -> np.ndarray:
    """Olver's expansion for the zeros of a Legendre polynomial, on McMahon's for those of J0."""
    beta, rho = (number - 0.25) * np.pi, count + 0.5
    # The series diverges at the first zero, where half of its smallest term is the best end.
    angle = (beta + 1 / (8 * beta) - 31 / (384 * beta**3) + 3779 / (30720 * beta**5)) / rho
    angle += (angle / np.tan(angle) - 1) / (8 * angle * rho**2)
    return np.sin(angle / 2) ** 2
