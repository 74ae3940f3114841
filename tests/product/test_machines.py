"""GPUs, clusters, containers, Windows and Arm, as far as a CPU, the meta device and mocks can show them."""

import contextlib
import gc
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dformerpp
from dformerpp import InputError, devices, processes
from dformerpp.descriptions.pretrained import PretrainedEncoder
from dformerpp.inference.runtimes.pytorch import cuda_graph
from dformerpp.models.surfaces import surface_features
from dformerpp.ops import bands, constants, convolution
from dformerpp.ops.attention.window import window_inside
from dformerpp.ops.private_api import onednn
from dformerpp.token_cache import TokenCache
from dformerpp.training.trainer import synchronise_batch_norms
from dformerpp.weights.encoders import load_encoder
from dformerpp.weights.sources import load_weights
from support import QUICK, assert_same_weights, plan_for, use_gpus

META, CUDA = torch.device("meta"), torch.device("cuda")


class Operations(TorchDispatchMode):
    """Records each operation's name, and the devices of the tensors that it takes."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(
            (function.__name__, {each.device.type for each in args if torch.is_tensor(each) and each.ndim})
        )
        return function(*args, **(kwargs or {}))


@pytest.mark.skipif(torch.cuda.is_available() or torch.backends.mps.is_available(), reason="needs a GPU that fails")
def test_a_gpu_that_is_counted_but_cannot_compute(monkeypatch, said):
    use_gpus(monkeypatch, 1)
    assert devices.pick_device("auto") == torch.device("cpu")
    assert "cannot use the cuda device (" in said()
    with pytest.raises(InputError, match="cannot use the device cuda"):
        devices.pick_device("cuda")


def test_synchronised_batch_norm_keeps_timms_activations_and_frozen_layers():
    model, image = timm.create_model("test_efficientnet").eval(), torch.randn(2, 3, 32, 32)
    expected = model(image)
    synchronise_batch_norms(model)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    assert all(isinstance(norm, torch.nn.SyncBatchNorm) and not norm.training for norm in norms)
    assert model(image).equal(expected)


@pytest.mark.parametrize("allowed", [False, True])
def test_the_tf32_switch_leaves_every_getter_working(allowed):
    def switches():
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        return matmul.allow_tf32, cudnn.allow_tf32, torch.get_float32_matmul_precision(), cudnn.conv.fp32_precision

    before = switches()
    with devices.tensor_float32(CUDA, allowed):
        assert switches()[:3] == (allowed, allowed, "high" if allowed else "highest")
    assert switches() == before


def test_nothing_is_copied_from_the_host_in_every_call(monkeypatch):
    for name in "tensor", "from_numpy":  # a copy to the meta device leaves no trace
        monkeypatch.setattr(torch, name, None)
    monkeypatch.setattr(torch.Tensor, "new_tensor", None)
    with Operations() as operations:
        surface_features(torch.ones(1, 1, 12, 16, device=META))
        assert window_inside.__wrapped__(5, 6, META).shape == (9, 1, 5, 6, 1)
    assert set().union(*(places for _, places in operations.seen)) == {"meta"}


def test_a_captured_graph_holds_the_constants_that_it_reads(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: None))
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    ramp, read = constants.cached_constant(torch.arange), []
    replay = cuda_graph.GraphReplay(lambda inputs: read.append(weakref.ref(ramp(3))) or inputs + ramp(3))
    for _ in range(cuda_graph.CALLS_BEFORE_CAPTURE + 1):
        replay(torch.ones(3))
        for other in range(100, 100 + constants.KEPT):  # another model fills the shared cache
            ramp(other)
    gc.collect()
    assert read[0]() is read[-1]() is not None


def test_off_the_cpu_scores_are_resized_as_one_image(monkeypatch):
    scores = torch.randn(5, 7, 9)
    expected = torch.nn.functional.interpolate(scores[None], (30, 41), mode="bilinear")[0].transpose(0, 1)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with Operations() as operations:
        found = torch.cat(list(bands.resized_bands(scores, (30, 41))))
    torch.testing.assert_close(found, expected)
    assert [name for name, _ in operations.seen if "upsample" in name] == ["upsample_bilinear2d.default"]


@torch.no_grad()
def test_on_arm_the_convolution_is_not_fused(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_acl_available", lambda: True)
    onednn(torch.float32)  # its trial would be seen too
    with Operations() as operations:
        convolution.depthwise_gelu(torch.randn(1, 4, 8, 8), torch.randn(4, 1, 3, 3), None)
    assert "convolution.default" in dict(operations.seen)


def test_cached_tokens_come_on_the_device_of_the_image(tmp_path, monkeypatch):
    monkeypatch.setenv("DFORMERPP_CACHE", str(tmp_path))
    monkeypatch.setattr("dformerpp.token_cache.digest", lambda *_: "key")
    cache = TokenCache(10**6)
    cache.tokens("encoder", torch.ones(1, 3, 4, 4), torch.exp)
    assert cache.tokens("encoder", torch.ones(1, 3, 4, 4, device=META), None).device == META


def test_an_export_that_runs_on_the_cpu_never_reports_cuda(small_model, tmp_path, scenes, monkeypatch):
    run = dformerpp.train(scenes, tmp_path / "run", settings=QUICK | {"model": small_model, "steps": 1})
    export = dformerpp.export(run, out=tmp_path)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    assert dformerpp.Segmenter(export).device == "cpu"
    with pytest.raises(InputError, match="onnxruntime-gpu"):
        dformerpp.Segmenter(export, "cuda")


def test_devices_count_from_the_one_that_is_named(monkeypatch):
    use_gpus(monkeypatch, 4)
    assert processes.process_count(2, torch.device("cuda:2")) == 2
    with pytest.raises(InputError, match="there are 1"):
        processes.process_count(2, torch.device("cuda:3"))


def test_the_default_batch_has_a_sample_for_every_process(scenes):
    assert plan_for(scenes, processes=16).settings.batch_size == 16
    assert plan_for(scenes, processes=16, batch_size=4).settings.batch_size == 4


def test_workers_need_no_process_or_shared_memory(small_model, scenes, tmp_path, monkeypatch):
    settings = QUICK | {"model": small_model}
    alone = dformerpp.train(scenes, tmp_path / "alone", settings=settings).run
    monkeypatch.setattr("multiprocessing.process.BaseProcess.start", None)
    threaded = dformerpp.train(scenes, tmp_path / "threaded", settings=settings | {"workers": 3}).run
    assert_same_weights(alone / "last", threaded / "last")


def keep_open(monkeypatch, is_open):
    """As on Windows, a file that another program has open cannot be replaced."""
    replace = Path.replace

    def replace_unless_open(path, target):
        if is_open(Path(target)):
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)


def test_files_in_use_do_not_end_a_run(small_model, scenes, tmp_path, monkeypatch, said):
    settings, refusals = QUICK | {"model": small_model, "save_minutes": 0, "validations": 4}, iter([True] * 3)
    free = dformerpp.train(scenes, tmp_path / "free", settings=settings).run
    keep_open(
        monkeypatch,
        lambda path: path.suffix in (".csv", ".html") or (path.suffix == ".safetensors" and next(refusals, False)),
    )
    busy = dformerpp.train(scenes, tmp_path / "busy", settings=settings).run
    for kept in "best", "last":
        assert_same_weights(free / kept, busy / kept)
    assert said().count("metrics.csv is not up to date") == 1

    keep_open(monkeypatch, lambda path: path.parent.name == "last")
    with pytest.raises(InputError, match="whole, in last-new"):
        dformerpp.train(scenes, tmp_path / "blocked", settings=settings)
    assert_same_weights(free / "last", tmp_path / "blocked/last-new")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loaded_weights_keep_no_hold_on_their_file(run):
    weights = load_weights(run)
    assert f"{weights.source}/model.safetensors" not in Path("/proc/self/maps").read_text()


def test_a_failed_download_quotes_its_cause_but_no_password(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Check your connection") from Exception("proxy http://me:secret@proxy:1 said 407")

    for name in "get_hf_file_metadata", "snapshot_download":
        monkeypatch.setattr(huggingface_hub, name, fail)
    encoder = PretrainedEncoder(repository="tests/absent", revision="0", sha256="")
    for download in lambda: load_encoder(encoder), lambda: load_weights("hf:tests/absent"):
        with pytest.raises(InputError, match="proxy http://proxy:1 said 407"):
            download()
