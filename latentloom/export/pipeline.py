"""Write a whole pipeline: the base model's folder, with what was trained laid over it."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from latentloom.adapters.patch import PatchedWeights, WeightPatch
from latentloom.families import layout
from latentloom.families.clip_tokenizer import TokenizerFiles
from latentloom.families.pretrained import USUAL_LATENT_SCALE, PretrainedModel
from latentloom.families.stable_diffusion import old_stack
from latentloom.runs import capabilities
from latentloom.system.json_files import read_json, write_json
from latentloom.weights.files import WeightFile, Weights, cast, write_weights


def write_for_diffusers(
    out: Path, base: PretrainedModel, patch: WeightPatch, dtype: str | None
) -> None:
    """Safetensors, under the names that the base used."""
    _copy_descriptions(out, base)
    for weights in _components(base, patch):
        file = out / weights.component / layout.weight_file_name(weights.component, ".safetensors")
        is_alike = isinstance(weights.base, WeightFile) and weights.base.path.suffix == file.suffix
        if weights.is_changed or dtype or not is_alike:
            arrays = cast(weights, dtype)
            write_weights(file, {weights.base_names[name]: arrays[name] for name in arrays})
        else:
            shutil.copyfile(weights.base.path, file)


def write_for_onediff(
    out: Path, base: PretrainedModel, patch: WeightPatch, dtype: str | None
) -> None:
    """What the OneFlow stack's old libraries read: .bin files, under the published names."""
    capabilities.enforce_model(base, "oneflow")
    _copy_descriptions(out, base)
    if not (out / "tokenizer/vocab.json").exists():
        TokenizerFiles(base.folder_of("tokenizer")).write_plain(out / "tokenizer", base.token_limit)
    if base.has("feature_extractor"):
        processor = ["transformers", old_stack.IMAGE_PROCESSOR]
        write_json(out / layout.INDEX, base.index | {"feature_extractor": processor})
    for weights in _components(base, patch):
        arrays = old_stack.for_old_stack(weights.component, weights)
        if weights.component == "vae" and base.latent_scale != USUAL_LATENT_SCALE:
            _rescale_latents(arrays, base.latent_scale / USUAL_LATENT_SCALE)
            config = base.config("vae") | {"scaling_factor": USUAL_LATENT_SCALE}
            write_json(out / "vae" / "config.json", config)
        file = out / weights.component / layout.weight_file_name(weights.component, ".bin")
        write_weights(file, cast(arrays, dtype))


def _rescale_latents(vae: Weights, gain: float) -> None:
    """Move `gain` into the VAE's weights: onediff hard-codes the usual scaling factor."""
    weight, bias = vae["quant_conv.weight"].copy(), vae["quant_conv.bias"].copy()
    mean, log_variance = slice(len(bias) // 2), slice(len(bias) // 2, None)
    weight[mean] *= gain
    bias[mean] *= gain
    bias[log_variance] += 2 * np.log(gain)
    vae |= {"quant_conv.weight": weight, "quant_conv.bias": bias}
    vae["post_quant_conv.weight"] = vae["post_quant_conv.weight"] / np.float32(gain)


def _components(base: PretrainedModel, patch: WeightPatch) -> Iterator[PatchedWeights]:
    for component in filter(base.has, layout.WEIGHTED_COMPONENTS):
        yield PatchedWeights(component, base.weights(component), patch)


def _copy_descriptions(out: Path, base: PretrainedModel) -> None:
    shutil.copyfile(base.folder / layout.INDEX, out / layout.INDEX)
    for component in filter(base.has, (*layout.WEIGHTED_COMPONENTS, *layout.WEIGHTLESS_COMPONENTS)):
        (out / component).mkdir()
        # A run's own tokenizer may lie at the top of a repository, among other files.
        is_borrowed = component == "tokenizer" and base.tokenizer
        for file in base.folder_of(component).iterdir():
            if (
                file.name in TokenizerFiles.NAMES
                if is_borrowed
                else layout.is_description(file.name)
            ):
                shutil.copyfile(file, out / component / file.name)
    scheduler = out / "scheduler" / layout.config_name("scheduler")
    for file, content in ((out / layout.INDEX, base.index), (scheduler, base.config("scheduler"))):
        if read_json(file) != content:
            write_json(file, content)
