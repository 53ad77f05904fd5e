"""Draw pictures with onediff's pipeline."""

import os
import tempfile
from pathlib import Path
from typing import Any

import oneflow as flow

from latentloom.data.noise import NoiseSchedule
from latentloom.data.tokenizer import TokenizerFiles
from latentloom.engines.oneflow import mock
from latentloom.engines.oneflow.hardware import probe
from latentloom.errors import UserError
from latentloom.pretrained.base_model import USUAL_LATENT_SCALE, BaseModel
from latentloom.weights.files import Array
from latentloom.weights.parts import Overlay


class Sampler:
    def __init__(
        self,
        base: BaseModel,
        overlay: Overlay,
        precision: str | None,
        safety_checker: bool,
        beside_training: bool,
    ) -> None:
        mock.enable()
        from onediff import OneFlowStableDiffusionPipeline
        from transformers import CLIPTokenizer

        from latentloom.model.parts import load_parts

        self._device = probe().device
        on_gpu = self._device == "cuda"
        if precision == "bf16" or (precision == "fp16" and not on_gpu):
            raise UserError(f"onediff cannot generate in {precision} on this device. Use fp32.")
        self._dtype = flow.float16 if on_gpu and precision != "fp32" else flow.float32
        options: dict[str, Any] = load_parts(base, overlay)
        options["scheduler"] = _scheduler(base)
        # onediff divides by the usual factor whatever the VAE's config says.
        options["vae"].post_quant_conv.weight.mul_(USUAL_LATENT_SCALE / base.latent_scale)
        with tempfile.TemporaryDirectory() as folder:
            TokenizerFiles(base.folder / "tokenizer").write_plain(Path(folder), base.token_limit)
            options["tokenizer"] = CLIPTokenizer.from_pretrained(folder)
        if not safety_checker:
            options |= {"safety_checker": None, "feature_extractor": None}
        variables = dict(os.environ)
        self._pipeline = OneFlowStableDiffusionPipeline.from_pretrained(str(base.folder), **options)
        self._compiles = on_gpu and not beside_training
        if beside_training:  # onediff has turned on rewrites for inference, which break an update.
            for name in set(os.environ) - set(variables):
                del os.environ[name]
            os.environ.update(variables)
        for part in self._pipeline.components.values():
            if isinstance(part, flow.nn.Module):
                part.to(self._device).to(self._dtype)
        self._pipeline.set_progress_bar_config(disable=True)

    def __call__(
        self, tokens: Array, latents: Array, seeds: list[int], has_negative: bool, **options: Any
    ) -> Any:
        from latentloom.model.encoders import embedding

        with flow.no_grad():
            ids = flow.tensor(tokens, device=self._device)
            text = embedding([self._pipeline.text_encoder], ids).flatten(1, 2)
        # This pipeline has no argument for embeddings, and would cut a long prompt.
        self._pipeline._encode_prompt = lambda *_: text.repeat_interleave(len(latents), dim=0)
        generator = flow.Generator(self._device)
        generator.manual_seed(seeds[0])
        return self._pipeline(
            "",
            latents=flow.tensor(latents, dtype=self._dtype),
            generator=generator,
            num_images_per_prompt=len(latents),
            # At exactly 1, onediff never takes a denoising step.
            guidance_scale=max(options.pop("guidance_scale"), 1 + 1e-6),
            compile_unet=self._compiles,
            compile_vae=self._compiles,
            return_dict=False,
            **options,
        )


def _scheduler(base: BaseModel) -> Any:
    import diffusers

    config = base.config("scheduler")
    if config.get("rescale_betas_zero_snr"):  # This release knows it only as a table.
        config["trained_betas"] = NoiseSchedule(config).betas().tolist()
    return getattr(diffusers, base.index["scheduler"][1]).from_config(config)
