"""Where rays from one point first meet simple solids. The y axis points up."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rays:
    origin: np.ndarray
    directions: np.ndarray
    """(3, rays), scaled so that the distance along a ray is depth along the optical axis."""


Hit = tuple[np.ndarray, np.ndarray]
"""The depth of each ray's hit, infinite for a miss, and the (3, rays) surface normals."""


def _slabs(rays: Rays, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Per axis, where each ray enters and leaves the range from `low` to `high`."""
    first, second = ((corner - rays.origin)[:, None] / rays.directions for corner in (low, high))
    return np.minimum(first, second), np.maximum(first, second)


def room(rays: Rays, low: np.ndarray, high: np.ndarray) -> Hit:
    """A box seen from inside."""
    leaves = _slabs(rays, low, high)[1]
    depth = leaves.min(0)
    return depth, -np.sign(rays.directions) * (leaves == depth)


def box(rays: Rays, low: np.ndarray, high: np.ndarray, turn: float = 0.0) -> Hit:
    """A box between two corners, then turned about its upright axis."""
    cos, sin = np.cos(turn), np.sin(turn)
    rotation = np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
    local = Rays(rotation @ (rays.origin - (low + high) / 2), rotation @ rays.directions)
    enters, leaves = _slabs(local, (low - high) / 2, (high - low) / 2)
    depth = enters.max(0)
    normals = rotation.T @ (-np.sign(local.directions) * (enters == depth))
    return np.where((depth > 0) & (depth < leaves.min(0)), depth, np.inf), normals


def ball(rays: Rays, centre: np.ndarray, radius: float, axes: tuple[int, int, int] = (1, 1, 1)) -> Hit:
    """A sphere. With a zero in `axes`, it is an endless cylinder along that axis."""
    offset, directions = (rays.origin - centre) * axes, rays.directions * np.array(axes)[:, None]
    square, along = (directions**2).sum(0), offset @ directions
    reach = along**2 - square * (offset @ offset - radius**2)
    depth = (-along - np.sqrt(np.abs(reach))) / square
    return np.where((reach > 0) & (depth > 0), depth, np.inf), (offset[:, None] + depth * directions) / radius
