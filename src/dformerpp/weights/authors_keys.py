"""The authors' parameter names, and ours."""

import re

from torch import Tensor

# Applied in order to a key without its `backbone.` prefix. `{stream}` is `rgb`, or `depth` for the `_e` twin.
_BLOCK = (
    (r"norm1(_e)?\.", "{stream}_norm."),
    (r"attn\.proj(_e)?\.", "{stream}_update.project."),
    (r"norm2(_e)?\.", "{stream}_update.mlp.outer_norm."),
    (r"mlp(_e)?\.norm\.", "{stream}_update.mlp.norm."),
    (r"mlp(_e)?\.fc1\.", "{stream}_update.mlp.expand."),
    (r"mlp(_e)?\.pos\.", "{stream}_update.mlp.conv."),
    (r"mlp(_e)?\.fc2\.", "{stream}_update.mlp.reduce."),
    (r"attn\.q(_e)?\.", "attention.{stream}_query."),
    (r"attn\.kv(_e)?\.", "attention.key_value.{stream}."),
    (r"attn\.qkv(_e)?\.", "attention.query_key_value.{stream}."),
    (r"attn\.sr(_e)?\.", "attention.{stream}_pooler.mix."),
    (r"attn\.norm(_e)?\.", "attention.{stream}_pooler.norm."),
    (r"attn\.temperature(_e)?$", "attention.{stream}_sharpener.temperature"),
    (r"attn\.query_embedding(_e)?$", "attention.{stream}_sharpener.embedding"),
    (r"attn\.relative_pos_bias_local$", "attention.window_bias"),
    (r"attn\.learnable_tokens$", "attention.window_tokens"),
    (r"attn\.learnable_bias$", "attention.window_offset"),
    (r"attn\.cpb_fc1\.", "attention.position_bias.hidden."),
    (r"attn\.cpb_fc2\.", "attention.position_bias.output."),
)
_CONFERENCE_BLOCK = (
    (r"attn\.norm(_e)?\.", "{stream}_norm."),
    (r"attn\.l\.", "rgb_guide."),
    (r"attn\.conv\.", "rgb_gate.conv."),
    (r"attn\.a\.", "rgb_gate.mix."),
    (r"attn\.q\.", "rgb_gate.values."),
    (r"attn\.e_fore\.", "depth_guide."),
    (r"attn\.e_conv\.", "depth_gate.conv."),
    (r"attn\.e_back\.", "depth_gate.mix."),
    (r"attn\.q_cut\.", "depth_gate.values."),
    (r"attn\.short_cut_linear\.", "awareness.query."),
    (r"attn\.kv\.", "awareness.key_value."),
    (r"layer_scale_1(_e)?$", "{stream}_update.project_scale"),
    (r"layer_scale_2(_e)?$", "{stream}_update.mlp_scale"),
    *((theirs.replace("mlp(_e)?", "mlp(_e)?2?"), ours) for theirs, ours in _BLOCK if "_update." in ours),
)
_RULES = (
    (r"downsample_layers(_e)?\.(?P<index>\d)\.", "encoder.stages.{stage}.{stream}_embedding."),
    *(
        (rf"stages\.(?P<index>\d)\.(?P<block>\d+)\.{theirs}", "encoder.stages.{stage}.blocks.{block}." + ours)
        for theirs, ours in _CONFERENCE_BLOCK
    ),
    (r"patch_embed(_e)?(?P<stage>\d)\.proj\.", "encoder.stages.{stage}.{stream}_embedding.conv."),
    (r"patch_embed(_e)?(?P<stage>\d)\.norm\.", "encoder.stages.{stage}.{stream}_embedding.norm."),
    (r"norm(_e)?(?P<stage>\d)\.", "encoder.stages.{stage}.{stream}_norm."),
    *(
        (rf"block(?P<stage>\d)\.(?P<block>\d+)\.{theirs}", "encoder.stages.{stage}.blocks.{block}." + ours)
        for theirs, ours in _BLOCK
    ),
    (r"decode_head\.squeeze\.conv\.", "head.squeeze."),
    (r"decode_head\.squeeze\.bn\.", "head.squeeze_norm."),
    (r"decode_head\.hamburger\.ham_in\.conv\.", "head.context_in."),
    (r"decode_head\.hamburger\.ham_out\.conv\.", "head.context_out."),
    (r"decode_head\.hamburger\.ham_out\.bn\.", "head.context_norm."),
    (r"decode_head\.align\.conv\.", "head.align."),
    (r"decode_head\.align\.bn\.", "head.align_norm."),
    (r"decode_head\.conv_seg\.", "head.classifier."),
)


def our_key(key: str) -> str:
    """Our name for one of the authors' keys. A key that no rule covers keeps its name."""
    key = key.removeprefix("module.").removeprefix("backbone.")
    for theirs, ours in _RULES:
        if match := re.match(theirs, key):
            groups = match.groupdict()
            stream = "depth" if "_e" in match.groups() else "rgb"
            stage = groups.get("index") or int(groups.get("stage", 0)) - 1  # DFormer counts from 0, DFormer++ from 1
            start = ours.format(stream=stream, stage=stage, block=groups.get("block"))
            return start + key[match.end() :]
    return key


def our_shape(key: str, tensor: Tensor) -> Tensor:
    """The authors' tensor without the axes of length one that we do not keep. `key` is our name for it."""
    if key.endswith((".temperature", ".embedding", ".window_offset")) and tensor.ndim == 3:
        return tensor.squeeze(1)
    is_pointwise_convolution = tensor.ndim == 4 and tensor.shape[2:] == (1, 1)
    return tensor[:, :, 0, 0] if is_pointwise_convolution else tensor
