"""Importing the libraries that only some jobs need."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from dformerpp.errors import InputError

PACKAGES = {
    "coremltools": "coremltools",
    "h5py": "h5py scipy",
    "imagecodecs": "imagecodecs",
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
    for variable, value in NO_TELEMETRY.items():
        os.environ.setdefault(variable, value)
    try:
        return import_module(name)
    except ImportError:
        raise InputError(f"This needs {name}. Install it with: pip install {PACKAGES[name]}") from None


def needs_whole_install(what: str, package: str) -> InputError:
    return InputError(
        f"{what} needs {package}, which is not installed. The light install only predicts with ONNX and OpenVINO "
        "exports. Use one as the weights, or install all of dformerpp: `pip install .` in its clone."
    )


def require_pytorch(what: str) -> None:
    if find_spec("torch") is None:
        raise needs_whole_install(what, "PyTorch")
