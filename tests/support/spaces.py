"""Quadratures on the sphere and the simplex in three dimensions."""

import numpy as np

from jaxscore import Quadrature


def _sphere():
    # By Archimedes' theorem, area is uniform in height and longitude.
    box = Quadrature.interval([-1, 0], [1, 2 * np.pi], [24, 48])
    height, longitude = box.points.T
    radius = np.sqrt(1 - height**2)
    points = [radius * np.cos(longitude), radius * np.sin(longitude), height]
    return Quadrature(np.stack(points, 1), box.weights)


def _simplex():
    box = Quadrature.interval([0, 0], [1, 1], 24)
    first, share = box.points.T
    points = [first, (1 - first) * share, (1 - first) * (1 - share)]
    return Quadrature(np.stack(points, 1), box.weights * (1 - first))


SPHERE, SIMPLEX = _sphere(), _simplex()
