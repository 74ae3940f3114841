"""RGB-D semantic segmentation with DFormer++."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.5.0"

# Names are imported on first use, so that `dformerpp --help` does not wait for PyTorch.
_HOMES = {
    "DepthEstimator": "estimation.estimator",
    "InputError": "errors",
    "Interrupted": "errors",
    "PointCloud": "inference.point_cloud",
    "Result": "inference.result",
    "Segmenter": "inference.segmenter",
    "analyze_cost": "analysis.comparison",
    "analyze_features": "analysis.activations",
    "analyze_predictions": "analysis.comparison",
    "analyze_robustness": "analysis.robustness",
    "analyze_statistics": "analysis.activations",
    "benchmark": "analysis.speed",
    "check": "checking.api",
    "create_model": "models",
    "demo": "walkthrough",
    "estimate_depth": "estimation.folders",
    "evaluate": "evaluation.api",
    "export": "exporting.api",
    "import_checkpoint": "weights.authors",
    "keep_freed_memory": "allocator",
    "list_models": "models",
    "load_model": "weights.sources",
    "model_costs": "analysis.cost",
    "predict": "inference.folders",
    "prepare": "preparation.api",
    "pretrain": "training.api",
    "register_encoder": "models",
    "render": "data.rendering.scenes",
    "train": "training.api",
}
_SUBPACKAGES = ("models", "ops")
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from dformerpp import models as models
    from dformerpp import ops as ops
    from dformerpp.allocator import keep_freed_memory as keep_freed_memory
    from dformerpp.analysis.activations import analyze_features as analyze_features
    from dformerpp.analysis.activations import analyze_statistics as analyze_statistics
    from dformerpp.analysis.comparison import analyze_cost as analyze_cost
    from dformerpp.analysis.comparison import analyze_predictions as analyze_predictions
    from dformerpp.analysis.cost import model_costs as model_costs
    from dformerpp.analysis.robustness import analyze_robustness as analyze_robustness
    from dformerpp.analysis.speed import benchmark as benchmark
    from dformerpp.checking.api import check as check
    from dformerpp.data.rendering.scenes import render as render
    from dformerpp.errors import InputError as InputError
    from dformerpp.errors import Interrupted as Interrupted
    from dformerpp.estimation.estimator import DepthEstimator as DepthEstimator
    from dformerpp.estimation.folders import estimate_depth as estimate_depth
    from dformerpp.evaluation.api import evaluate as evaluate
    from dformerpp.exporting.api import export as export
    from dformerpp.inference.folders import predict as predict
    from dformerpp.inference.point_cloud import PointCloud as PointCloud
    from dformerpp.inference.result import Result as Result
    from dformerpp.inference.segmenter import Segmenter as Segmenter
    from dformerpp.models import create_model as create_model
    from dformerpp.models import list_models as list_models
    from dformerpp.models import register_encoder as register_encoder
    from dformerpp.preparation.api import prepare as prepare
    from dformerpp.training.api import pretrain as pretrain
    from dformerpp.training.api import train as train
    from dformerpp.walkthrough import demo as demo
    from dformerpp.weights.authors import import_checkpoint as import_checkpoint
    from dformerpp.weights.sources import load_model as load_model


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES, "__version__"]
