"""What the benchmarks' converters have in common: finding a download's parts, and writing its frames."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dformerpp.console import log
from dformerpp.data.findings import Findings
from dformerpp.errors import InputError, listing
from dformerpp.extras import library
from dformerpp.preparation.writer import DatasetWriter


class ComputedImage:
    """An image that has to be computed: `make(*arguments)`. The paths among them are what it needs."""

    def __init__(self, make: Callable[..., np.ndarray], *arguments: Any) -> None:
        self.make, self.arguments = make, arguments

    def files(self) -> list[Path]:
        return [argument for argument in self.arguments if isinstance(argument, Path)]


@dataclass(frozen=True)
class SourceFrame:
    """Each part is a file to link, or an image to compute."""

    name: str
    split: str
    rgb: Path | ComputedImage
    depth: Path | ComputedImage | None
    label: Path | ComputedImage

    def parts(self) -> dict[str, Path | ComputedImage]:
        parts = {"RGB": self.rgb, "Depth": self.depth, "Label": self.label}
        return {role: part for role, part in parts.items() if part}

    def files(self) -> list[Path]:
        files = []
        for part in self.parts().values():
            files += [part] if isinstance(part, Path) else part.files()
        return files


@dataclass(frozen=True)
class Benchmark:
    description: Mapping[str, Any]
    """The content of dataset.yaml."""
    frames: Sequence[SourceFrame]
    official_counts: Mapping[str, int]


def numbered(names: Sequence[str]) -> dict[str, Any]:
    """The description of labels that run from 1, with 0 for void."""
    return {"ignore": [0], "classes": dict(enumerate(names, 1))}


def find(source: Path, name: str) -> Path | None:
    """An archive may unpack into a folder of its own, or two."""
    places = (place for above in ("", "*/", "*/*/") for place in sorted(source.glob(above + name)))
    return next(places, source if source.resolve().name == name else None)


def require(source: Path, origins: Mapping[str, str]) -> list[Path]:
    """The files or folders of those names. `origins` says where each comes from."""
    found = [find(source, name) for name in origins]
    if missing := [f"{name} ({origins[name]})" for name, path in zip(origins, found, strict=True) if not path]:
        raise InputError(f"{source} lacks {listing(missing)}. Download and unpack that into it.")
    return [path for path in found if path]


@contextmanager
def reporting_bad_download(*files: Path) -> Iterator[None]:
    """Names the files whose content is not what the official ones hold."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # HDF5, MATLAB and the text formats each fail in their own ways
        raise InputError(
            f"{listing(files)} is cut short, or not the official file: {error!r}. Download it again."
        ) from error


def read_matlab(path: Path) -> dict[str, Any]:
    io = library("scipy.io")
    with reporting_bad_download(path):
        return dict(io.loadmat(path, simplify_cells=True))


def read_lines(path: Path) -> list[str]:
    """The first column of a list."""
    with reporting_bad_download(path):
        return [line.split()[0].replace("\\", "/") for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def write_benchmark(benchmark: Benchmark, writer: DatasetWriter, *, skip_missing: bool) -> None:
    lacking = {frame.name: [file for file in frame.files() if not file.exists()] for frame in benchmark.frames}
    frames, findings = [frame for frame in benchmark.frames if not lacking[frame.name]], Findings()
    missing = dict.fromkeys(file for files in lacking.values() for file in files)
    if skip_missing and frames:
        findings.warn("The download lacks {files}, so those frames are left out.", missing)
    else:
        findings.fault("The download lacks {files}. Complete it, or ask for --skip-missing.", missing)
    if not benchmark.frames:
        findings.fault("The download holds no frames. Check that its archives are unpacked.")
    findings.require_none()

    def write(frame: SourceFrame) -> None:
        for role, part in frame.parts().items():
            if isinstance(part, Path):
                writer.link(role, frame.name, part)
            elif not writer.has(role, frame.name):
                with reporting_bad_download(*part.files()):
                    pixels = part.make(*part.arguments)
                writer.save(role, frame.name, pixels)

    writer.begin((file for frame in frames for file in frame.files()), resume=True)
    writer.convert(frames, write, SourceFrame.files)
    counts = Counter(frame.split for frame in frames)
    writer.finish(benchmark.description, {split: [f.name for f in frames if f.split == split] for split in counts})
    if short := [
        f"{counts[split]} {split}, not {n}" for split, n in benchmark.official_counts.items() if counts[split] != n
    ]:
        log.warning(
            f"This is not the whole benchmark, so its scores do not compare. Frames: {listing(short, 3, '; ')}."
        )
    if frames[0].depth is None:
        log.info(
            f"It has no depth yet. Next: dformerpp estimate-depth {writer.root / 'RGB'} --out {writer.root / 'Depth'}"
        )
