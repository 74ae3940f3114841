"""ADE20K's scene parsing benchmark. It has no depth: `estimate-depth` adds that."""

from pathlib import Path

from dformerpp.preparation.downloads import Benchmark, SourceFrame, numbered, reporting_bad_download, require

COUNTS = {"train": 20_210, "val": 2000}
FOLDERS = {"train": "training", "val": "validation"}


def read(source: Path) -> Benchmark:
    parts = dict.fromkeys(["images", "annotations", "objectInfo150.txt"], "ADEChallengeData2016.zip")
    images, labels, table = require(source, parts)
    with reporting_bad_download(table):
        rows = [line.split(None, 4) for line in table.read_text("utf-8").splitlines()[1:] if line.strip()]
        names = [row[4].split(",")[0].strip() for row in rows]
    frames = [
        SourceFrame(image.stem, split, image, None, labels / folder / f"{image.stem}.png")
        for split, folder in FOLDERS.items()
        for image in sorted((images / folder).glob("[!.]*.jpg"))
    ]
    return Benchmark({"depth_unit": "relative", **numbered(names)}, frames, COUNTS)
