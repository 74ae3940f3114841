import csv
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dformerpp
from dformerpp import InputError
from dformerpp.data.augmentation import photo_augmentation
from dformerpp.data.augmentation.views import View
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.training.optimizers import learning_rate
from dformerpp.training.photo_samples import CentreCrops, PhotoSamples, mix
from dformerpp.training.run_folder import RunFolder
from dformerpp.training.settings.recipes import read_recipe
from dformerpp.training.tasks.classification import Classification
from dformerpp.training.teachers import Teacher, encoder_teacher
from dformerpp.training.trainer import Trainer
from dformerpp.weights.sources import load_weights
from support import PRETRAINING, QUICK, agreement, assert_same_weights, plan_of, relative_error, tensors_of

CPU = torch.device("cpu")
STEM = "encoder.stages.0.depth_embedding.conv.weight"


def pretrain(data, out, settings=(), **options):
    return dformerpp.pretrain(data, out, settings=PRETRAINING | dict(settings), device="cpu", **options)


def planned(photos, recipe=None, **overrides):
    task = Classification(photos)
    plan = plan_of(task, recipe, **{"model": None} | overrides)
    return task.photos, plan


def test_photos_become_an_encoder_that_fine_tunes_at_another_size(photos, estimators, scenes, tmp_path):
    own = shutil.copytree(photos, tmp_path / "photos")
    with pytest.raises(InputError, match="dformerpp estimate-depth"):
        pretrain(own, tmp_path / "pretrained")
    dformerpp.estimate_depth(own, own / "depth", estimator=estimators("depth-anything"), device="cpu")
    pretrained = pretrain(own, tmp_path / "pretrained")
    assert pretrained.metrics["val_top5"] == 100
    assert "top1" in (pretrained.run / "report.html").read_text()
    with pytest.raises(InputError, match="Fine-tune it first"):
        dformerpp.Segmenter(pretrained.run)
    tuned = dformerpp.train(scenes, tmp_path / "run", init=pretrained.run, settings=QUICK | {"lr": 1e-12}).run
    ours, theirs = tensors_of(tuned / "best"), tensors_of(pretrained.run / "best")
    assert all(torch.allclose(ours[key], theirs[key], atol=1e-8) for key in theirs if key.startswith("encoder."))
    assert [load_weights(run).config.reference_size for run in (pretrained.run, tuned)] == [(32, 32), (48, 64)]
    assert len(dformerpp.evaluate(scenes, tuned).frame_accuracy) == 5


def test_the_classifier_learns_what_only_depth_shows(photos, tmp_path):
    plain = {"steps": 40, "batch_size": 8, "rand_augment": 0, "mixup": 0, "cutmix": 0, "erasing": 0}
    result = pretrain(photos, tmp_path / "run", plain)
    assert result.metrics["val_top1"] == 100
    plan = RunFolder(result.run).load().plan
    model = Classification(photos).create_model(plan).eval()
    model.load_state_dict(tensors_of(result.run / "last"))
    inputs, number = CentreCrops(planned(photos)[0].val, plan.config, plan.settings)[0]
    guesses = [model(inputs[None, :3], depth).argmax() for depth in (inputs[None, 3:], inputs[None, 3:].flip(2))]
    assert guesses == [number, 1 - number]


def test_the_default_is_the_papers_recipe(photos):
    recipe = read_recipe("imagenet")
    assert (recipe.epochs, recipe.batch_size, recipe.lr, recipe.weight_decay, recipe.ema) == (300, 1024, 1e-3, 0.05, 0)
    settings = planned(photos)[1].settings
    assert (settings.model, settings.crop, settings.batch_size, settings.steps) == (
        "dformerpp-tiny",
        (224, 224),
        16,
        600,
    )
    rates = [learning_rate(settings, step) for step in (4, 300, 450)]
    assert rates == pytest.approx([5e-4, 5e-4, 1e-3 * np.sin(np.pi / 8) ** 2])


def test_the_loss_is_timms_soft_target_loss(photos):
    from timm.data.mixup import mixup_target
    from timm.loss import SoftTargetCrossEntropy

    index, plan = planned(photos, model="dformerpp-nano", crop=(32, 32))
    batch = torch.utils.data.default_collate(
        PhotoSamples(index.train, plan.config, plan.settings).__getitems__(range(6))
    )
    task = Classification(photos)
    task.plan, task.model = plan, task.create_model(plan).eval()
    model, ours = task.model, task(*batch) / 6
    targets = mixup_target(batch[1][:, 0], 2, batch[2][0].item(), smoothing=0.1)
    torch.testing.assert_close(ours, SoftTargetCrossEntropy()(model(batch[0][:, :3], batch[0][:, 3:]), targets))


@given(st.integers(0, 1000), st.integers(1, 5), st.sampled_from([(0.8, 0), (0, 1), (0.8, 1)]))
def test_mixing_gives_colour_and_depth_the_share_that_it_reports(seed, count, alphas):
    images = [torch.full((4, 9, 14), float(number)) for number in range(count)]
    share = mix(images, *alphas, np.random.default_rng(seed))
    for number, image in enumerate(images):
        assert image[0].mean().item() == pytest.approx(share * number + (1 - share) * (count - 1 - number), abs=1e-5)
        assert torch.equal(image[0], image[3])


def test_geometry_moves_both_inputs_and_colour_changes_spare_depth(monkeypatch):
    from timm.data import auto_augment

    grey = np.random.default_rng(0).integers(60, 200, (6, 8), np.uint8).repeat(16, 0).repeat(16, 1)
    square = Image.fromarray(grey.astype(np.float32) - 124).resize((192, 192), Image.Resampling.NEAREST)
    monkeypatch.setattr(photo_augmentation, "OPERATION_PROBABILITY", 1)
    names = auto_augment.rand_augment_choices("", increasing=True)
    assert len(names) == 15
    for seed, name in enumerate(names):
        monkeypatch.setattr(auto_augment, "rand_augment_choices", lambda *_, name=name, **__: [name])
        rng, photo = np.random.default_rng(seed), Image.fromarray(grey).convert("RGB")
        cropped = photo_augmentation.random_crop((photo, square), (64, 64), rng, flip=True)
        colour, depth = map(np.asarray, photo_augmentation.rand_augment(cropped, 9, rng))
        if name in ("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"):
            assert not np.array_equal(depth, cropped[1])
            assert np.abs(colour[..., 0] - (depth + 124)).mean() < 3, name
        else:
            np.testing.assert_array_equal(depth, cropped[1])


def test_erasing_leaves_depth_whole(photos):
    index, plan = planned(photos, model="dformerpp-nano", crop=(32, 32))
    plain, erased = (
        PhotoSamples(index.train, plan.config, plan.settings.model_copy(update={"erasing": share}))[3][0]
        for share in (0, 1)
    )
    assert torch.equal(plain[3], erased[3])
    assert 0.01 < (plain[0] != erased[0]).float().mean() < 0.36


def test_validation_crops_as_torchvision_does():
    from torchvision.transforms import v2

    photo = Image.fromarray(render_scene(0, (384, 512)).rgb)
    ours, _ = photo_augmentation.centre_crop((photo, photo.convert("F")), (168, 168))
    theirs = v2.CenterCrop(168)(v2.Resize(192, v2.InterpolationMode.BICUBIC)(photo))
    assert relative_error(ours, theirs) < 0.005


def test_a_damaged_photo_does_not_end_the_run_but_missing_depth_does(photos, tmp_path, said):
    own = shutil.copytree(photos.parent, tmp_path / "own") / "ImageNet"
    for split in "train", "val":
        (own / split / "n01/0.JPEG").write_text("no photo")
    assert pretrain(own, tmp_path / "run", {"steps": 5}).metrics["val_top5"] == 100
    assert all(words in said() for words in ("Another photo takes its place", "It is not scored"))
    shutil.rmtree(tmp_path / "own/Depth_ImageNet/train/n02")
    with pytest.raises(InputError, match=r"no depth for train/n02/0\.JPEG"):
        pretrain(own, tmp_path / "other")


def test_the_average_is_what_is_saved_and_it_survives_a_resume(photos, tmp_path, monkeypatch):
    settings, seen, update = {"ema": 0.2, "steps": 5}, [], Trainer._update

    def watched(trainer, *arguments):
        seen.append(trainer.task.model.state_dict()[STEM].clone())
        if trainer.checkpoint.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return update(trainer, *arguments)

    unbroken = pretrain(photos, tmp_path / "unbroken", settings).run
    monkeypatch.setattr(Trainer, "_update", watched)
    with pytest.raises(dformerpp.Interrupted):
        pretrain(photos, tmp_path / "run", settings)
    run = dformerpp.pretrain(photos, tmp_path / "run", resume=True, device="cpu").run
    assert_same_weights(run / "last", unbroken / "last")
    expected = seen[0]
    for decay, weights in zip(
        [0.1, 2 / 11, 0.2, 0.2, 0.2], [*seen[1:], RunFolder(run).load().model[STEM]], strict=True
    ):
        expected = decay * expected + (1 - decay) * weights
    torch.testing.assert_close(tensors_of(run / "last")[STEM], expected, atol=1e-7, rtol=0)


def test_colour_only_pretraining_needs_no_depth_and_is_converted(photos, scenes, tmp_path, said):
    alone = shutil.copytree(photos, tmp_path / "photos")
    pretrained = pretrain(alone, tmp_path / "rgb", recipe="imagenet-rgb").run
    tuned = dformerpp.train(scenes, tmp_path / "run", init=pretrained, settings=QUICK | {"lr": 1e-12}).run
    grey = torch.randn(1, 1, 9, 9)
    answers = (
        F.conv2d(grey, tensors_of(tuned / "best")[STEM]),
        F.conv2d(grey.repeat(1, 3, 1, 1), tensors_of(pretrained / "best")[STEM]),
    )
    torch.testing.assert_close(*answers)
    assert "Converting" in said()
    assert "anew" not in said()


def test_a_model_of_one_input_ignores_the_other(own_scenes, tmp_path, scene):
    by_depth = dformerpp.Segmenter(
        dformerpp.train(own_scenes, tmp_path / "d", settings=QUICK | {"inputs": "depth"}).run
    )
    first, second = (by_depth.predict(rgb, scene.depth).probabilities for rgb in (scene.rgb, 255 - scene.rgb))
    np.testing.assert_array_equal(first, second)
    shutil.rmtree(own_scenes / "Depth")
    run = dformerpp.train(own_scenes, tmp_path / "c", settings=QUICK | {"inputs": "rgb"}).run
    by_colour = dformerpp.Segmenter(run)
    assert agreement(by_colour.predict(scene.rgb), by_colour.predict(scene.rgb, scene.depth)) == 1
    assert len(dformerpp.evaluate(own_scenes, run).frame_accuracy) == 5


def test_the_hybrid_regime_chains_through_init(photos, tmp_path):
    scenes = dformerpp.render(tmp_path / "scenes", 6, size="48x64")
    synthetic = dformerpp.train(scenes, tmp_path / "synthetic", recipe="synthetic", settings=QUICK).run
    hybrid = pretrain(photos, tmp_path / "hybrid", {"lr": 1e-12}, init=synthetic).run
    torch.testing.assert_close(tensors_of(hybrid / "last")[STEM], tensors_of(synthetic / "best")[STEM])


@given(st.integers(0, 1000))
def test_a_views_transform_is_its_geometry(seed):
    image = np.dstack(np.meshgrid(np.arange(1.0, 61), np.arange(1.0, 41))).astype(np.float32)
    view = View.draw(np.random.default_rng(seed), (40, 60), (36, 50), [0.55, 0.87, 1, 1.75], flip=True)
    grid = F.affine_grid(torch.from_numpy(view.transform())[None], [1, 1, 36, 50], align_corners=False)
    replayed = F.grid_sample(torch.from_numpy(image).permute(2, 0, 1)[None], grid, "bilinear", "border", False)
    seen = (grid[0].abs().amax(-1) < 1).numpy()
    np.testing.assert_allclose(replayed[0].permute(1, 2, 0).numpy() * seen[..., None], view.of_image(image), atol=1e-3)


def test_the_teachers_map_is_the_encoders_last_layer(random_encoder, scenes):
    dataset, weights = Dataset(scenes), encoder_teacher("dinov2-small")
    teacher, mirror = Teacher(weights, dataset, CPU, None, 1), torch.tensor([[[-1.0, 0, 0], [0, 1, 0]]])
    ours, seen = teacher.targets(["00003"], mirror, (4, 5))
    rgb = F.interpolate(teacher.runtime.inputs(dataset.read("00003"))[:, :3], (56, 70), mode="bilinear")
    theirs = weights.create_model().eval().encoder.forward_features(rgb)[:, 1:].view(1, 4, 5, -1)
    assert seen.all()
    assert relative_error(ours.permute(0, 2, 3, 1).flip(2), theirs) < 0.02


def test_distillation_learns_without_labels_and_never_sees_the_test_frames(random_encoder, own_scenes, tmp_path):
    shutil.rmtree(own_scenes / "Label")
    (own_scenes / "dataset.yaml").unlink()
    (own_scenes / "RGB/00030.png").write_text("a test frame that cannot be read")
    settings = QUICK | {"steps": 20, "validations": 10}
    result = dformerpp.pretrain(own_scenes, tmp_path / "run", objective="distill", settings=settings, device="cpu")
    rows = csv.DictReader((result.run / "metrics.csv").read_text().splitlines())
    similarities = [float(row["val_similarity"]) for row in rows if row["val_similarity"]]
    assert similarities[0] + 10 < similarities[-1] <= 100
    assert len(load_weights(result.run).provenance.trained) == 24
    assert read_recipe(result.run / "settings.yaml").objective == "distill"


def test_a_segmenter_teaches_in_place_of_the_labels(run, segmenter, own_scenes, tmp_path):
    for file in (own_scenes / "Label").iterdir():
        Image.new("L", (64, 48), 4).save(file)
    settings = QUICK | {"steps": 100, "batch_size": 8, "lr": 2e-3, "teacher_share": 1, "seed": 1}
    student = dformerpp.Segmenter(dformerpp.train(own_scenes, tmp_path / "run", teacher=run, settings=settings).run)
    scenes = [render_scene(seed, (48, 64)) for seed in range(900, 904)]
    assert np.mean([agreement(*(each.predict(s.rgb, s.depth) for each in (student, segmenter))) for s in scenes]) > 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "distil"}, "Did you mean 'distill'"),
        ({"recipe": "paper-nyu"}, "work of `train`"),
        ({"recipe": "imagenet-rgb", "objective": "classify", "settings": {"dice": 1}}, "no use for dice"),
        ({"model": "dformerpp-dino-small", "init": "none"}, "pretrained encoder already"),
        ({"settings": {"decoder": "both"}}, "no decoder"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(options, message, photos, tmp_path):
    with pytest.raises(InputError, match=message):
        dformerpp.pretrain(photos, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
