"""Labels an Intel RealSense camera's frames as they come, and says how far away each class is.

    pip install pyrealsense2
    python examples/live_camera.py [WEIGHTS]

For another camera, replace `realsense_frames`: any source of registered arrays will do.
"""

import sys
from collections.abc import Iterator

import numpy as np

import dformerpp

# BGR colour, depth, the metres per depth step, and (fx, fy, cx, cy)
Capture = tuple[np.ndarray, np.ndarray, float, tuple[float, float, float, float]]


def realsense_frames() -> Iterator[Capture]:
    import pyrealsense2 as rs

    pipeline, config = rs.pipeline(), rs.config()
    config.enable_stream(rs.stream.color, 640, 480, rs.format.bgr8, 30)
    config.enable_stream(rs.stream.depth, 640, 480, rs.format.z16, 30)
    profile = pipeline.start(config)
    unit = profile.get_device().first_depth_sensor().get_depth_scale()
    lens = profile.get_stream(rs.stream.color).as_video_stream_profile().get_intrinsics()
    to_colour = rs.align(rs.stream.color)  # depth must be registered to the colour image
    try:
        while True:
            frames = to_colour.process(pipeline.wait_for_frames())
            bgr, depth = (np.asarray(each.get_data()) for each in (frames.get_color_frame(), frames.get_depth_frame()))
            yield bgr, depth, unit, (lens.fx, lens.fy, lens.ppx, lens.ppy)
    finally:
        pipeline.stop()


def watch(segmenter: dformerpp.Segmenter, frames: Iterator[Capture]) -> None:
    for bgr, depth, unit, intrinsics in frames:
        # Arrays are taken as RGB. OpenCV, ROS's bgr8 and this stream give BGR, so say so.
        result = segmenter.predict(bgr, depth, channel_order="bgr", depth_unit=unit, intrinsics=intrinsics)
        cloud = result.point_cloud
        sure = cloud.confidence > 0.5
        distances = {
            name: np.median(cloud.points[chosen, 2])
            for value, name in result.classes.items()
            if (chosen := sure & (cloud.labels == value)).sum() > 0.01 * len(sure)
        }
        print(", ".join(f"{name} {metres:.2f} m" for name, metres in distances.items()))


if __name__ == "__main__":
    dformerpp.keep_freed_memory(192)
    watch(dformerpp.Segmenter(*sys.argv[1:2]), realsense_frames())
