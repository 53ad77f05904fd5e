"""What the flow-matching families share: a transformer on patches of a VAE's latents."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from latentloom.families import hub, layout
from latentloom.families.flow import published, single_file
from latentloom.families.flow.objective import FlowMatching, ResolutionShift
from latentloom.families.flow.renaming import Renaming
from latentloom.families.flow.tokenizers import PADDING
from latentloom.families.objective import Distribution, FlowLevels
from latentloom.families.overrides import ModelOverrides
from latentloom.families.pretrained import Config, LoraLayers, PretrainedModel, Rows, WeightsOf
from latentloom.families.tokenizer import Tokenizer
from latentloom.system.cache_store import key_of
from latentloom.system.errors import UserError
from latentloom.weights.files import Array, Shape, StoredWeights, WeightFile
from latentloom.weights.lazy import cast, derived
from latentloom.weights.streaming import stream_safetensors

SCHEDULER = "FlowMatchEulerDiscreteScheduler"
_DISTILLED = re.compile("turbo|schnell|lightning|distill", re.IGNORECASE)
# What other trainers put before a layer's name.
_PREFIXES = "transformer_", "diffusion_model_", "lora_unet_", "lora_transformer_", "lycoris_", ""
_ORIGINAL = re.compile(r"(?:(?:model\.)?diffusion_model\.|transformer\.|lora_unet_|lycoris_)?(.+)")


class FlowFamily(PretrainedModel):
    suits_cuda_graphs = False  # The kernels are so large that launching them costs nothing.
    cuts_captions, gpu_precision = True, "bf16"
    language_models: ClassVar[tuple[str, ...]] = ("text_encoder",)

    pipelines: ClassVar[tuple[str, ...]]  # the class names in its models' indexes
    repository: ClassVar[str]  # the model on the Hub that is meant for training
    distribution: ClassVar[Distribution] = "logit_normal"
    distilled_steps: ClassVar[int] = 8
    patch: ClassVar[int] = 2  # A token covers this many latents along each side.
    # Captions are padded to a multiple of this, with a mask. 0 means that they all have one length.
    text_step: ClassVar[int] = 0
    # The scheduler's config, if the family's pipeline brings its own and its models have none.
    built_in_scheduler: ClassVar[Config | None] = None
    names: ClassVar[Renaming] = Renaming({})
    file_mark: ClassVar[str]  # a tensor that only this family's single files have
    # If True, ComfyUI or diffusers loads a LoRA only under the original names.
    lora_has_original_names: ClassVar[bool] = False

    @classmethod
    def recognizes(cls, folder: Path, index: Config) -> bool:
        return index.get("_class_name") in cls.pipelines

    @classmethod
    def describe_file(
        cls, path: Path, overrides: ModelOverrides
    ) -> tuple[Path, ModelOverrides] | None:
        if single_file.prefix_of(WeightFile(path), cls.file_mark) is None:
            return None
        if not overrides.base_config:
            raise UserError(
                f"{path} is a {cls.title} transformer. Set base_config to the diffusers model "
                f"that has its configs, text encoder and VAE, such as {cls.repository}."
            )
        return hub.locate(overrides.base_config, None, ("vae", *cls.text_encoders)), overrides

    def checked(self) -> PretrainedModel:
        others = replace(self.overrides, base_config=None)
        PretrainedModel.checked(replace(self, overrides=others))
        if self.file and single_file.prefix_of(WeightFile(self.file), self.file_mark) is None:
            raise UserError(f"{self.file} is not a {self.title} model, as its base_config is.")
        for component in (*self.components, *self.weightless):
            if not (self.has(component) or (component == "scheduler" and self.built_in_scheduler)):
                raise UserError(f"{self.name} has no {component}, which {self.title} needs.")
            if component in self.components and self.config(component).get("quantization_config"):
                raise UserError(
                    f"The {component} of {self.name} is quantized. Use the model's bf16 version, "
                    "and set frozen_precision to save memory."
                )
        if self.has("scheduler") and (scheduler := self.index["scheduler"][1]) != SCHEDULER:
            raise UserError(f"{self.name} has the scheduler {scheduler}, and needs {SCHEDULER}.")
        return self

    def config(self, component: str) -> Config:
        if component == "scheduler" and self.built_in_scheduler and not self.has(component):
            return dict(self.built_in_scheduler)
        return super().config(component)

    def check_trainable(self, min_snr_gamma: float | None) -> list[str]:
        warning = (
            "The model is step-distilled, and training undoes that: its images blur unless you "
            f"give them more steps. Train on {self.repository}, and use the LoRA with both."
        )
        return super().check_trainable(min_snr_gamma) + [warning] * self.is_distilled

    def check_method(self, trained: Collection[str]) -> None:
        keys = {"vae": "train_vae", "text_encoder": "train_text_encoder"}
        if key := next((key for component, key in keys.items() if component in trained), None):
            raise UserError(
                f"Only the transformer of {self.title} is trained. Turn off model.{key}."
            )

    @property
    def is_distilled(self) -> bool:
        return bool(self.index.get("is_distilled") or _DISTILLED.search(self._label))

    @property
    def _label(self) -> str:
        """The model's own name, also if it is given as a snapshot in Hugging Face's cache."""
        path = Path(self.name)
        return path.parents[1].name if path.parent.name == "snapshots" else path.name

    @property
    def usual_sampling(self) -> tuple[int, float]:
        return (self.distilled_steps, 1.0) if self.is_distilled else super().usual_sampling

    # Shapes and conditions

    @property
    def native_size(self) -> int:
        return 1024

    @property
    def vae_factor(self) -> int:
        vae = self.config("vae")
        return 1 << len(vae.get("temperal_downsample") or vae["block_out_channels"][1:])

    @property
    def latent_channels(self) -> int:
        vae = self.config("vae")
        return int(vae.get("z_dim") or vae["latent_channels"])

    @property
    def size_multiple(self) -> int:
        return 2 * self.vae_factor

    def text_width(self, component: str) -> int:
        config = self.config(component)
        config = config.get("text_config") or config
        return int(config.get("hidden_size") or config["d_model"])

    def objective(self, min_snr_gamma: float | None = None) -> FlowMatching:
        """By default, training has the shift that the model's scheduler samples with."""
        if min_snr_gamma:
            raise UserError(f"{self.title} has no Min-SNR. Set train.min_snr_gamma=None.")
        config = self.config("scheduler")
        is_dynamic = config.get("use_dynamic_shifting")
        shift = self.resolution_shift if is_dynamic else float(config.get("shift", 1))
        return FlowMatching(self.distribution, shift)

    def flow_objective(self, levels: FlowLevels) -> FlowMatching:
        usual = self.objective()
        distribution = levels.distribution or usual.distribution
        if distribution == "uniform" and (levels.logit_mean, levels.logit_std) != (0, 1):
            raise UserError("train.flow's logit_mean and logit_std need distribution=logit_normal.")
        shift = self.resolution_shift if isinstance(levels.shift, str) else levels.shift
        return FlowMatching(distribution, shift or usual.shift, levels.logit_mean, levels.logit_std)

    @property
    def resolution_shift(self) -> ResolutionShift:
        config = self.config("scheduler")
        tokens = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        logarithms = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return ResolutionShift(tokens, logarithms, self.patch**2)

    def load_tokenizer(self, new_tokens: Mapping[str, int]) -> Tokenizer:
        if new_tokens:
            raise UserError(f"Textual inversion is not supported for {self.title}.")
        return self.caption_tokenizer()

    @abstractmethod
    def caption_tokenizer(self) -> Tokenizer: ...

    def text_conditions(self, text: Array, length: int) -> dict[str, Array]:
        if not self.text_step:
            return {"text": text}
        length += -length % self.text_step
        padded = np.full((length, *text.shape[1:]), PADDING * (text.dtype.kind == "i"), text.dtype)
        padded[: len(text)] = text
        return {"text": padded, "text_mask": np.arange(length) < len(text)}

    def text_digest(self) -> str:
        """Families share text encoders, and read different layers of them."""
        return key_of(self.family, super().text_digest(), self.text_layers)

    @property
    def text_layers(self) -> Shape:
        """The hidden states that the transformer is given, where 0 is the embedding's output."""
        return ()

    @property
    def text_depth(self) -> int:
        config = self.config("text_encoder")
        return int((config.get("text_config") or config)["num_hidden_layers"])

    # Files

    @classmethod
    def stored_name(cls, component: str, name: str) -> str:
        """A text encoder's names leave out the models that wrap it, which vary by release."""
        if component not in cls.text_encoders:
            return name
        return re.sub(r"^((text_|language_)?model\.)+", "", name)

    def weight_file(self, component: str) -> Path:
        if self.file and component == self.denoiser:
            return self.file
        return layout.require_weight_file(self.folder / component, component)

    def weights(self, component: str) -> StoredWeights:
        if self.file and component == self.denoiser:
            return single_file.TransformerFile(self.file, self.file_mark, self.renaming)
        return super().weights(component)

    @property
    def renaming(self) -> Renaming:
        return self.names

    def write_single_file(self, out: Path, weights_of: WeightsOf, dtype: str | None) -> None:
        """The transformer alone, for ComfyUI's `diffusion_models` folder."""
        weights = cast(weights_of(self.denoiser), dtype)
        stream_safetensors(out, derived(weights, self.renaming.to_original(weights)))

    def adapter_names(self, modules: Iterable[str]) -> Iterator[tuple[str, str]]:
        for module in modules:
            component, _, path = module.partition(".")
            if component == self.denoiser:
                yield from ((prefix + path, module) for prefix in _PREFIXES)
            elif component not in self.language_models:  # CLIP
                number = self.text_encoders.index(component) + 1
                for prefix in (f"{component}_", f"lora_te{number}_"):
                    yield from ((prefix + level + path, module) for level in ("", "text_model_"))

    def fused_layers(self, name: str) -> list[Rows]:
        found = _ORIGINAL.fullmatch(name)
        rule = self.renaming.split(found[1]) if found else None
        return (
            [x._replace(module=f"{self.denoiser}.{x.module}") for x in rule.parts] if rule else []
        )

    @classmethod
    def lora_layers(cls, layers: LoraLayers) -> LoraLayers:
        if not cls.lora_has_original_names:
            return layers
        own = {module.partition(".")[2]: pair for module, pair in layers.items()}
        return {f"diffusion_model.{name}": x for name, x in cls.names.fused_lora(own).items()}

    def kohya_names(self, modules: Iterable[str]) -> dict[str, str]:
        if not self.lora_has_original_names:
            return {module: module for module in modules}
        return {x: f"diffusion_model.{self.names.original(x.partition('.')[2])}" for x in modules}

    def kohya_header(self, title: str) -> dict[str, str]:
        return {"ss_base_model_version": self.family, "modelspec.title": title}

    @classmethod
    def write_descriptions(cls, folder: Path, components: Mapping[str, Config]) -> None:
        index = {"_class_name": cls.pipelines[0], "scheduler": ["diffusers", SCHEDULER]}
        published.write_descriptions(folder, index, components, cls.weightless)
