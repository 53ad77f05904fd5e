"""Stable Diffusion's original tensor names, still used by single files and the image UIs."""

from collections.abc import Iterator, Mapping
from typing import Any

PREFIXES = {"unet": "model.diffusion_model.", "vae": "first_stage_model."}
TEXT_PREFIXES = {
    ("sd1", "text_encoder"): "cond_stage_model.transformer.",
    ("sd2", "text_encoder"): "cond_stage_model.model.",
    ("sdxl", "text_encoder"): "conditioner.embedders.0.transformer.",
    ("sdxl", "text_encoder_2"): "conditioner.embedders.1.model.",
}
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_VAE_ATTENTION = {"group_norm": "norm", "query": "q", "key": "k", "value": "v"}
_OPEN_CLIP_LAYER = {
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
    "self_attn.out_proj": "attn.out_proj",
    "self_attn": "attn",
}

Pairs = Iterator[tuple[str, str]]


class Renaming:
    """Convert between a component's published and original names, leaving out its prefix."""

    def __init__(self, family: str, component: str, config: Mapping[str, Any]) -> None:
        self.prefix = PREFIXES.get(component) or TEXT_PREFIXES[family, component]
        self.is_open_clip = self.prefix.endswith(".model.")
        pairs = {"unet": _unet, "vae": _vae}.get(
            component, _open_clip if self.is_open_clip else None
        )
        self._to_original = dict(pairs(config)) if pairs else {}
        self._to_published = {
            original: published for published, original in self._to_original.items()
        }

    def original(self, published: str) -> str:
        return _with_start_replaced(published, self._to_original)

    def published(self, original: str) -> str:
        return _with_start_replaced(original, self._to_published)


def _with_start_replaced(name: str, table: Mapping[str, str]) -> str:
    steps = name.split(".")
    for length in range(len(steps), 0, -1):
        if new := table.get(".".join(steps[:length])):
            return ".".join([new, *steps[length:]])
    return name


def _inside(published: str, original: str, table: Mapping[str, str]) -> Pairs:
    return ((f"{published}.{ours}", f"{original}.{theirs}") for ours, theirs in table.items())


def _unet(config: Mapping[str, Any]) -> Pairs:
    yield from _inside("time_embedding", "time_embed", {"linear_1": "0", "linear_2": "2"})
    yield from _inside("add_embedding", "label_emb.0", {"linear_1": "0", "linear_2": "2"})
    yield from {
        "conv_in": "input_blocks.0.0",
        "conv_norm_out": "out.0",
        "conv_out": "out.2",
    }.items()
    yield from _inside("mid_block.resnets.0", "middle_block.0", _RESNET)
    yield "mid_block.attentions.0", "middle_block.1"
    yield from _inside("mid_block.resnets.1", "middle_block.2", _RESNET)
    # Each level has one extra slot: a downsampler on the way down, or a resnet on the way up.
    slots = config.get("layers_per_block", 2) + 1
    for level, kind in enumerate(config["up_block_types"]):
        down, up, has_attention = f"down_blocks.{level}", f"up_blocks.{level}", "Attn" in kind
        for slot in range(slots):
            inward = f"input_blocks.{level * slots + slot + 1}"
            outward = f"output_blocks.{level * slots + slot}"
            yield from _inside(f"{up}.resnets.{slot}", f"{outward}.0", _RESNET)
            if has_attention:
                yield f"{up}.attentions.{slot}", f"{outward}.1"
            if slot < slots - 1:
                yield from _inside(f"{down}.resnets.{slot}", f"{inward}.0", _RESNET)
                yield f"{down}.attentions.{slot}", f"{inward}.1"
            else:
                yield f"{down}.downsamplers.0.conv", f"{inward}.0.op"
                yield f"{up}.upsamplers.0", f"{outward}.{1 + has_attention}"


def _vae(config: Mapping[str, Any]) -> Pairs:
    levels = len(config["block_out_channels"])
    resnets: dict[str, str] = {}
    for half, way in (("encoder", "down"), ("decoder", "up")):
        yield f"{half}.conv_norm_out", f"{half}.norm_out"
        attention = _VAE_ATTENTION | {"proj_attn": "proj_out"}
        yield from _inside(f"{half}.mid_block.attentions.0", f"{half}.mid.attn_1", attention)
        resnets |= {f"{half}.mid_block.resnets.{n}": f"{half}.mid.block_{n + 1}" for n in (0, 1)}
        for level in range(levels):
            ours = f"{half}.{way}_blocks.{level}"
            theirs = f"{half}.{way}.{level if way == 'down' else levels - 1 - level}"
            yield f"{ours}.{way}samplers.0", f"{theirs}.{way}sample"
            for n in range(config.get("layers_per_block", 1) + 1):
                resnets[f"{ours}.resnets.{n}"] = f"{theirs}.block.{n}"
    for ours, theirs in resnets.items():
        yield ours, theirs
        yield f"{ours}.conv_shortcut", f"{theirs}.nin_shortcut"


def _open_clip(config: Mapping[str, Any]) -> Pairs:
    yield "text_model.embeddings.token_embedding", "token_embedding"
    yield "text_model.embeddings.position_embedding.weight", "positional_embedding"
    yield "text_model.final_layer_norm", "ln_final"
    yield "text_projection.weight", "text_projection"
    for layer in range(config["num_hidden_layers"]):
        names = f"text_model.encoder.layers.{layer}", f"transformer.resblocks.{layer}"
        yield from _inside(*names, _OPEN_CLIP_LAYER)
