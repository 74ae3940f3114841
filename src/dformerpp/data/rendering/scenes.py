"""Rendered indoor scenes with colour, sensor-like depth and exact labels.

Every surface draws its colour and pattern from the same stock, so colour never gives a class away. A picture
and a cabinet are both rectangles on a wall, and differ only in how far they stand out from it.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import yaml
from PIL import Image
from pydantic import Field

from dformerpp.claims import claimed_empty
from dformerpp.console import progress
from dformerpp.data.rendering import shapes
from dformerpp.data.rendering.shapes import Hit, Rays
from dformerpp.files import StrPath, replacing, write_text
from dformerpp.schema import Schema, Size, SizeField
from dformerpp.threads import READING_THREADS, writing_behind

CLASSES = {1: "wall", 2: "floor", 3: "ceiling", 4: "picture", 5: "cabinet", 6: "box", 7: "ball", 8: "pillar"}
WALL, FLOOR, CEILING, PICTURE, CABINET, BOX, BALL, PILLAR = CLASSES


@dataclass(frozen=True)
class Scene:
    rgb: np.ndarray
    depth: np.ndarray
    """uint16 millimetres, with 0 in the holes."""
    labels: np.ndarray
    """uint8 keys of `CLASSES`."""


def render_scene(seed: int, size: Size = (96, 128)) -> Scene:
    rng = np.random.default_rng(seed)
    extent = rng.uniform([4, 2.4, 3.8], [5.5, 2.8, 5])
    rays = _camera(rng, extent, size)
    depth, normals = shapes.room(rays, np.zeros(3), extent)
    surfaces = np.select([normals[1] > 0, normals[1] < 0], [1, 2], 0)
    classes = [WALL, FLOOR, CEILING]
    for label, (object_depth, object_normals) in _objects(rng, rays, extent):
        nearer = object_depth < depth
        depth, normals = np.minimum(depth, object_depth), np.where(nearer, object_normals, normals)
        surfaces[nearer] = len(classes)
        classes.append(label)

    points = rays.origin[:, None] + depth * rays.directions
    colour = _shade(rng, points, normals, surfaces, len(classes), extent)
    facing = np.abs((normals * rays.directions).sum(0)) / np.linalg.norm(rays.directions, axis=0)
    return Scene(
        colour.reshape(*size, 3),
        _sense(rng, depth.reshape(size), facing.reshape(size)),
        np.array(classes, np.uint8)[surfaces].reshape(size),
    )


def _camera(rng: np.random.Generator, extent: np.ndarray, size: Size) -> Rays:
    height, width = size
    rows, columns = np.mgrid[:height, :width].reshape(2, -1) + 0.5
    focal = rng.uniform(0.75, 0.95) * max(size)
    directions = np.stack([(columns - width / 2) / focal, (height / 2 - rows) / focal, np.ones_like(rows)])
    rotation = cv2.Rodrigues(rng.uniform([-0.05, -0.35, -0.05], [0.25, 0.35, 0.05]))[0]
    origin = np.array([extent[0] * rng.uniform(0.35, 0.65), rng.uniform(1.1, 1.6), 0.1])
    return Rays(origin, rotation @ directions)


def _objects(rng: np.random.Generator, rays: Rays, extent: np.ndarray) -> Iterator[tuple[int, Hit]]:
    width, _, length = extent
    for slot, label in enumerate(rng.permutation([PICTURE, CABINET, rng.choice([PICTURE, CABINET])])):
        centre = np.array([(slot + 0.5) * width / 3, rng.uniform(1.3, 1.7), length])
        half = np.array([*rng.uniform([0.4, 0.35], [0.62, 0.6]), 0.02 if label == PICTURE else rng.uniform(0.4, 0.6)])
        yield label, shapes.box(rays, centre - half, centre + half)
    for slot, label in enumerate(rng.permutation([BOX, BALL, PILLAR, rng.choice([BOX, BALL])])):
        radius = rng.uniform(0.3, 0.45)
        centre = np.array([(slot + 0.9) * width / 4.8, radius, rng.uniform(2.3, length - 1.1)])
        if label == BOX:
            yield label, shapes.box(rays, centre - radius, centre + radius, rng.uniform(0, np.pi / 2))
        elif label == BALL:
            yield label, shapes.ball(rays, centre, radius)
        else:
            yield label, shapes.ball(rays, centre, 0.55 * radius, axes=(1, 0, 1))


def _shade(
    rng: np.random.Generator,
    points: np.ndarray,
    normals: np.ndarray,
    surfaces: np.ndarray,
    count: int,
    extent: np.ndarray,
) -> np.ndarray:
    paint, waves = rng.uniform(0.2, 0.95, (count, 3)), rng.normal(0, 7, (count, 3))
    stripes = 1 + rng.uniform(0, 0.15, count)[surfaces] * np.sin((waves[surfaces].T * points).sum(0))
    to_lamp = (extent * rng.uniform([0.2, 0.6, 0.1], [0.8, 0.85, 0.4]))[:, None] - points
    light = 0.55 + 0.45 * ((normals * to_lamp).sum(0) / np.linalg.norm(to_lamp, axis=0)).clip(0)
    colour = 255 * paint[surfaces] * (stripes * light)[:, None]
    return (colour + rng.normal(0, 2, colour.shape)).clip(0, 255).astype(np.uint8)


def _sense(rng: np.random.Generator, depth: np.ndarray, facing: np.ndarray) -> np.ndarray:
    """What a structured-light camera would report: noise that grows with distance, and holes."""
    shadow = np.diff(depth, axis=1, append=depth[:, -1:]) < -0.25  # beside the left edge of a near object
    blobs = cv2.resize(rng.random((9, 12)), depth.shape[::-1], interpolation=cv2.INTER_CUBIC) > 0.97
    holes = shadow | blobs | (facing < 0.12) | (rng.random(depth.shape) < 0.003)
    noisy = depth + rng.normal(0, 0.0008, depth.shape) * depth**2
    return np.where(holes, 0, np.rint(1000 * noisy)).astype(np.uint16)


def render_dataset(root: Path, counts: Mapping[str, int], size: Size = (96, 128), seed: int = 0) -> None:
    """Writes a dataset folder with `counts[split]` scenes in each split, no two of them alike."""

    def write(name: str) -> None:
        scene = render_scene(seed << 32 | int(name), size)
        for folder, array in ("RGB", scene.rgb), ("Depth", scene.depth), ("Label", scene.labels):
            with replacing(root / folder / f"{name}.png", synced=False) as file:
                Image.fromarray(array).save(file, "PNG", compress_level=1)

    first = 0
    with progress("Rendering scenes", sum(counts.values())) as advance:
        for split, count in counts.items():
            names = [f"{number:05d}" for number in range(first, first + count)]
            first += count
            with writing_behind(write, names, READING_THREADS) as writings:
                for writing in writings:
                    writing.result()
                    advance()
            write_text(root / f"{split}.txt", "".join(f"{name}\n" for name in names))
    write_text(root / "dataset.yaml", yaml.safe_dump({"depth_unit": "mm", "classes": CLASSES}))


def render(out: StrPath, frames: int = 2000, *, size: str | Size = (240, 320), seed: int = 0) -> Path:
    """Writes a new dataset folder of rendered scenes, with a twentieth of them as `val`, and returns it."""
    request = _Request.parse({"frames": frames, "size": size, "seed": seed}, "Settings")
    val = math.ceil(request.frames / 20)
    with claimed_empty(Path(out)):
        render_dataset(Path(out), {"train": request.frames - val, "val": val}, size=request.size, seed=request.seed)
    return Path(out)


class _Request(Schema):
    frames: int = Field(ge=2)
    size: SizeField
    seed: int = Field(ge=0)
