"""Importing the libraries that only some jobs need."""

import os
from importlib import import_module
from typing import Any

from dformerpp.errors import InputError

PACKAGES = {
    "coremltools": "coremltools",
    "h5py": "h5py scipy",
    "nncf": "nncf",
    "onnx": "onnx",
    "onnx_ir.passes.common": "onnxscript onnxruntime",
    "onnxruntime": "onnxruntime",
    "onnxscript": "onnxscript onnxruntime",
    "OpenEXR": "openexr",
    "openvino": "openvino",
    "scipy.io": "h5py scipy",
    "tensorrt": "tensorrt",
}
# These libraries would otherwise report their use to their makers.
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "ORT_DISABLE_TELEMETRY": "1"}


def library(name: str) -> Any:
    os.environ.update(NO_TELEMETRY | {key: os.environ[key] for key in NO_TELEMETRY if key in os.environ})
    try:
        return import_module(name)
    except ImportError:
        raise InputError(f"This needs {name}. Install it with: pip install {PACKAGES[name]}") from None
