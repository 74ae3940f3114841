"""Small, random models of the architectures of public depth estimators, saved as the hub has them."""

import torch

VIT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
NECK = {"neck_hidden_sizes": [8, 8, 8, 8], "fusion_hidden_size": 16}


def save_estimator(architecture, folder):
    import transformers as hf

    torch.manual_seed(0)
    stages = {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
    backbone = hf.Dinov2Config(**VIT, **stages, image_size=64, patch_size=16)
    square, keeping_aspect = (
        {"size": {"height": 64, "width": 64}},
        {"keep_aspect_ratio": True, "ensure_multiple_of": 32},
    )
    if architecture.startswith("depth-anything"):
        kind = "metric" if architecture.endswith("metric") else "relative"
        config = hf.DepthAnythingConfig(
            backbone_config=backbone, patch_size=16, reassemble_hidden_size=16, depth_estimation_type=kind, **NECK
        )
        processor = hf.DPTImageProcessor(**square, **keeping_aspect)
    elif architecture == "dpt":
        config = hf.DPTConfig(**VIT, **NECK, intermediate_size=32, image_size=64, backbone_out_indices=[0, 1, 2, 3])
        processor = hf.DPTImageProcessor(**square)
    elif architecture == "dpt-dinov2":
        config, processor = hf.DPTConfig(backbone_config=backbone, **NECK), hf.DPTImageProcessor(**square)
    elif architecture == "zoedepth":
        config = hf.ZoeDepthConfig(backbone_config=backbone, **NECK, bottleneck_features=16, num_relative_features=8)
        processor = hf.ZoeDepthImageProcessor(**square, **keeping_aspect)
    else:
        vit = {"model_type": "dinov2", **VIT, "image_size": 32, "patch_size": 8}
        config = hf.DepthProConfig(
            **{f"{part}_model_config": vit for part in ("image", "patch", "fov")},
            fusion_hidden_size=16,
            patch_size=32,
            intermediate_hook_ids=[1, 0],
            intermediate_feature_dims=[16, 16],
            scaled_images_feature_dims=[16, 16, 16],
            merge_padding_value=1,
        )
        processor = hf.DepthProImageProcessor(size={"height": 128, "width": 128})
    model = hf.AutoModelForDepthEstimation.from_config(config)
    with torch.no_grad():  # as initialised, the output is nearly constant or cut off at zero
        for name, layer in model.named_modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
                torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
                if "head" in name and layer.out_channels == 1:
                    layer.weight.abs_().mul_(0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
