"""A Stable Diffusion model, and the facts about it that need no weights."""

import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from latentloom.families import hub, layout
from latentloom.families.overrides import ModelOverrides
from latentloom.families.stable_diffusion import marks, single_file, variants
from latentloom.system.errors import UserError, blaming, listing
from latentloom.system.json_files import read_object
from latentloom.weights.files import StoredWeights, WeightFile, open_weights, shards_of

USUAL_LATENT_SCALE = 0.18215  # what a VAE whose config is silent uses
_CHECKER = ("safety_checker", "feature_extractor")
# A model that was converted from Flax may keep those classes' names.
_CLASSES = {
    "unet": "(Flax)?UNet2DConditionModel",
    "vae": "(Flax)?AutoencoderKL",
    "text_encoder": "(Flax)?CLIPTextModel(WithProjection)?",
    "text_encoder_2": "(Flax)?CLIPTextModelWithProjection",
}
_OTHER_INPUTS = ("class_embed_type", "num_class_embeds")


@dataclass(frozen=True)
class PretrainedModel:
    name: str  # a hub name, an absolute path or "@demo"
    revision: str | None  # the commit, for a model from the hub
    folder: Path
    overrides: ModelOverrides = field(default_factory=ModelOverrides)
    file: Path | None = None  # A single file has the weights, and `folder` only describes them.
    vae: Path | None = None  # the weights that `usage.vae_path` names
    tokenizer: Path | None = None  # A run may bring its own.

    @classmethod
    def find(
        cls,
        name: str,
        revision: str | None = None,
        overrides: ModelOverrides | None = None,
        *,
        weights: bool = True,
    ) -> "PretrainedModel":
        overrides, found = (
            overrides or ModelOverrides(),
            hub.locate(name, revision, weights=weights),
        )
        if found.is_file():
            folder, overrides = single_file.describe(found, overrides)
            model = cls(str(found), None, folder, overrides, found)
        elif overrides.base_config:
            raise UserError(f"{name} has its own configs. base_config is for a single file.")
        elif hub.is_local(name):
            model = cls(name if name.startswith("@") else str(found), None, found, overrides)
        else:
            model = cls(name, found.name, found, overrides)
        with blaming(f"A config in {model.folder}"):
            model._check_architecture()
            model._check_overrides()
            if overrides.vae_path:
                model = replace(model, vae=model._other_vae(overrides.vae_path))
        if weights or model.revision is None:
            for component in model.components:
                if missing := [file for file in model.weight_files(component) if not file.exists()]:
                    raise UserError(f"Weights are missing. Download them again:{listing(missing)}")
        return model

    def as_arguments(self) -> dict[str, Any]:
        """Those of `generate` that find this model again without asking the hub."""
        overrides = asdict(self.overrides) | {
            "base_config": str(self.folder) if self.file else None
        }
        overrides["vae_path"] = self.vae and str(
            self.vae.parent if self.vae.suffix == ".json" else self.vae
        )
        return {"model": str(self.file or self.folder), **overrides}

    def download(self) -> None:
        """Fetch the weights of a model that was found without them."""
        if self.revision:
            PretrainedModel.find(self.name, self.revision)

    @property
    def index(self) -> dict[str, Any]:
        index = read_object(self.folder / layout.INDEX)
        if self.overrides.zero_terminal_snr:
            index["scheduler"] = ["diffusers", self.config("scheduler")["_class_name"]]
        if self.file:
            index |= {component: [None, None] for component in _CHECKER if component in index}
        return index

    def has(self, component: str) -> bool:
        return bool(self.index.get(component, [None])[0]) and (self.folder / component).is_dir()

    def folder_of(self, component: str) -> Path:
        return (self.tokenizer if component == "tokenizer" else None) or self.folder / component

    def config(self, component: str) -> dict[str, Any]:
        config = read_object(self.folder / component / layout.config_name(component))
        return self.overrides.scheduler(config) if component == "scheduler" else config

    @property
    def is_xl(self) -> bool:
        return self.has("text_encoder_2")

    @property
    def family(self) -> str:
        """Stable Diffusion 2 differs from 1 by its text encoder, which is OpenCLIP's."""
        is_open_clip = self.config("text_encoder").get("hidden_act") == "gelu"
        return "sdxl" if self.is_xl else "sd2" if is_open_clip else "sd1"

    @property
    def predicts_v(self) -> bool:
        return self.config("scheduler").get("prediction_type") == "v_prediction"

    @property
    def text_encoders(self) -> tuple[str, ...]:
        return layout.TEXT_ENCODERS[: 1 + self.is_xl]

    @property
    def components(self) -> tuple[str, ...]:
        return "unet", "vae", *self.text_encoders

    def weights(self, component: str) -> StoredWeights:
        file, is_other_vae = self.weight_file(component), component == "vae" and self.vae
        if self.file and not is_other_vae:
            return single_file.ComponentWeights(
                file, self.family, component, self.config(component)
            )
        stored = open_weights(file)
        if is_other_vae and isinstance(stored, WeightFile) and single_file.has_vae(stored):
            return single_file.ComponentWeights(
                file, self.family, component, self.config(component)
            )
        return stored

    def weight_file(self, component: str) -> Path:
        """The index, where the weights are in shards."""
        if own := (self.vae if component == "vae" else None) or self.file:
            return own
        return _weight_file(self.folder / component, component)

    def weight_files(self, component: str) -> list[Path]:
        return shards_of(self.weight_file(component))

    @property
    def token_limit(self) -> int:
        return int(self.config("text_encoder").get("max_position_embeddings", 77))

    def text_width(self, component: str) -> int:
        return int(self.config(component).get("hidden_size", 512))

    @property
    def pooled_width(self) -> int | None:
        return self.config("text_encoder_2").get("projection_dim", 512) if self.is_xl else None

    def text_layers(self, component: str) -> int:
        """How many of the encoder's layers are run."""
        # SDXL reads both encoders before their last layer, and pools the second after it.
        unused = component == "text_encoder" if self.is_xl else (self.overrides.clip_skip or 1) - 1
        return int(self.config(component).get("num_hidden_layers", 12)) - unused

    @property
    def latent_scale(self) -> float:
        return float(self.config("vae").get("scaling_factor", USUAL_LATENT_SCALE))

    @property
    def native_size(self) -> int:
        return int(self.config("unet").get("sample_size") or 64) * self.vae_factor

    def latent_shape(self, size: int) -> tuple[int, int, int]:
        factor = max(self.vae_factor, 8)  # The pipelines insist on 8 whatever the VAE.
        if size % factor:
            nearest = max(factor, round(size / factor) * factor)
            raise UserError(
                f"The size must be a multiple of {factor} for this model's VAE, and {size} is not. "
                f"Try --size {nearest}."
            )
        side = size // self.vae_factor
        return self.config("vae").get("latent_channels", 4), side, side

    @property
    def vae_factor(self) -> int:
        return 1 << (len(self.config("vae")["block_out_channels"]) - 1)

    def _check_architecture(self) -> None:
        if not (self.folder / layout.INDEX).is_file():
            raise UserError(
                f"{self.overrides.base_config or self.name} has no {layout.INDEX}, so it is not a "
                "whole diffusers model. Give a base model; a LoRA goes to --adapter."
            )
        index = self.index
        if "text_encoder_2" in index and "unet" in index and not self.has("text_encoder"):
            raise variants.unsupported(self.name, "SDXL's refiner")
        usable = all(index.get(component, [None])[0] for component in self.components)
        usable = usable and ("text_encoder_2" in index) == self.is_xl
        if not usable or not all(re.fullmatch(_CLASSES[x], index[x][1]) for x in self.components):
            raise variants.unsupported(self.name, f"a {index.get('_class_name')}")
        unet = self.config("unet")
        variants.check_channels(self.name, unet.get("in_channels", 4), self.latent_shape(512)[0])
        for component in self.components:
            if self.config(component).get("quantization_config"):
                raise variants.quantized(self.name, f"a quantization_config in its {component}")
        if needs := next(filter(unet.get, _OTHER_INPUTS), None):
            raise variants.unsupported(self.name, f"a model with further inputs ({needs})")
        is_edm = "EDM" in self.config("scheduler").get("_class_name", "")
        if self.file and not is_edm and marks.is_edm(WeightFile(self.file)):
            raise single_file.edm_refusal(self.file)

    def _other_vae(self, name: str) -> Path:
        """Only its weights are taken. The scale of the latents is the one that the UNet knows."""
        file = found = hub.locate_vae(name)
        if found.is_dir():
            folder = found / "vae" if (found / "vae").is_dir() else found
            scale = read_object(folder / "config.json").get("scaling_factor", USUAL_LATENT_SCALE)
            if scale != self.latent_scale:
                raise UserError(
                    f"The VAE {name} is for another family of models: it scales its latents by "
                    f"{scale}, and {self.name} by {self.latent_scale}."
                )
            file = _weight_file(folder, "vae")
        shapes = replace(self, vae=file).weights("vae").shapes()
        if shapes.get("quant_conv.bias") != (2 * self.latent_shape(512)[0],):
            raise UserError(f"vae_path is {name}, which is not a VAE for {self.name}.")
        return file

    def _check_overrides(self) -> None:
        if self.overrides.clip_skip and self.is_xl:
            raise UserError("SDXL always reads the layer before the last. Leave clip_skip out.")
        if self.text_layers("text_encoder") < 1:
            raise UserError(f"clip_skip={self.overrides.clip_skip} skips the whole text encoder.")
        if self.overrides.zero_terminal_snr and not self.predicts_v:
            raise UserError(
                "With zero_terminal_snr the last timestep is pure noise, and predicting that "
                "teaches nothing. Set prediction_type to v_prediction as well."
            )


def _weight_file(folder: Path, component: str) -> Path:
    if best := layout.weight_file_in(folder, component):
        return best
    expected = layout.weight_file_name(component, ".safetensors")
    raise UserError(f"{folder} has no {expected} or .bin. Download the model again.")
