"""A Stable Diffusion model, and the facts about it that need no weights."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from latentloom.errors import UserError
from latentloom.json_files import read_json
from latentloom.pretrained import hub, layout, single_file
from latentloom.pretrained.usage import Usage
from latentloom.weights.files import StoredWeights, WeightFile

USUAL_LATENT_SCALE = 0.18215  # what a VAE whose config is silent uses
_CHECKER = ("safety_checker", "feature_extractor")


@dataclass(frozen=True)
class BaseModel:
    name: str  # a hub name, an absolute path or "@demo"
    revision: str | None  # the commit, for a model from the hub
    folder: Path
    usage: Usage = field(default_factory=Usage)
    file: Path | None = None  # A single file has the weights, and `folder` only describes them.

    @classmethod
    def find(
        cls,
        name: str,
        revision: str | None = None,
        usage: Usage | None = None,
        *,
        weights: bool = True,
    ) -> "BaseModel":
        usage, found = usage or Usage(), hub.locate(name, revision, weights=weights)
        if found.is_file():
            folder, usage = single_file.describe(found, usage)
            model = cls(str(found), None, folder, usage, found)
        elif usage.base_config:
            raise UserError(f"{name} has its own configs. base_config is for a single file.")
        elif hub.is_local(name):
            model = cls(name if name.startswith("@") else str(found), None, found, usage)
        else:
            model = cls(name, found.name, found, usage)
        model._check_architecture()
        model._check_usage()
        if weights or model.revision is None:
            for part in model.parts:
                model.weight_file(part)
        return model

    def as_arguments(self) -> dict[str, Any]:
        """Those of `generate` that find this model again without asking the hub."""
        usage = asdict(self.usage) | {"base_config": str(self.folder) if self.file else None}
        return {"model": str(self.file or self.folder), **usage}

    def download(self) -> None:
        """Fetch the weights of a model that was found without them."""
        if self.revision:
            BaseModel.find(self.name, self.revision)

    @property
    def index(self) -> dict[str, Any]:
        index = dict(read_json(self.folder / layout.INDEX))
        if self.usage.zero_terminal_snr:
            index["scheduler"] = ["diffusers", self.config("scheduler")["_class_name"]]
        if self.file:
            index |= {part: [None, None] for part in _CHECKER if part in index}
        return index

    def has(self, part: str) -> bool:
        return bool(self.index.get(part, [None])[0]) and (self.folder / part).is_dir()

    def config(self, part: str) -> dict[str, Any]:
        config = dict(read_json(self.folder / part / layout.config_name(part)))
        return self.usage.scheduler(config) if part == "scheduler" else config

    @property
    def is_xl(self) -> bool:
        return self.has("text_encoder_2")

    @property
    def family(self) -> str:
        """Stable Diffusion 2 differs from 1 by its text encoder, which is OpenCLIP's."""
        is_open_clip = self.config("text_encoder").get("hidden_act") == "gelu"
        return "sdxl" if self.is_xl else "sd2" if is_open_clip else "sd1"

    @property
    def text_parts(self) -> tuple[str, ...]:
        return layout.TEXT_PARTS[: 1 + self.is_xl]

    @property
    def parts(self) -> tuple[str, ...]:
        return "unet", "vae", *self.text_parts

    def weights(self, part: str) -> StoredWeights:
        if self.file:
            return single_file.Part(self.file, self.family, part, self.config(part))
        return WeightFile(self.weight_file(part))

    def weight_file(self, part: str) -> Path:
        if self.file:
            return self.file
        files = [f"{part}/{file.name}" for file in (self.folder / part).glob("*")]
        if best := layout.best_weight_file(part, files):
            return self.folder / best
        expected = layout.weight_file_name(part, ".safetensors")
        raise UserError(
            f"{self.folder / part} has no {expected} or .bin. Download the model again."
        )

    @property
    def token_limit(self) -> int:
        return int(self.config("text_encoder").get("max_position_embeddings", 77))

    def text_width(self, part: str) -> int:
        return int(self.config(part).get("hidden_size", 512))

    @property
    def pooled_width(self) -> int | None:
        return self.config("text_encoder_2").get("projection_dim", 512) if self.is_xl else None

    def text_layers(self, part: str) -> int:
        """How many of the encoder's layers are run."""
        # SDXL reads both encoders before their last layer, and pools the second after it.
        unused = part == "text_encoder" if self.is_xl else (self.usage.clip_skip or 1) - 1
        return int(self.config(part).get("num_hidden_layers", 12)) - unused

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
                f"{self.usage.base_config or self.name} has no {layout.INDEX}, so it is not a "
                "whole diffusers model. Give a base model; a LoRA goes to --adapter."
            )
        index = self.index
        usable = all(index.get(part, [None])[0] for part in self.parts)
        usable = usable and ("text_encoder_2" in index) == self.is_xl
        if not usable or self.config("unet").get("in_channels", 4) != self.latent_shape(512)[0]:
            raise UserError(
                f"{self.name} is a {index.get('_class_name')}. Only text-to-image models of "
                "Stable Diffusion 1.x, 2.x and XL are supported."
            )

    def _check_usage(self) -> None:
        if self.usage.clip_skip and self.is_xl:
            raise UserError("SDXL always reads the layer before the last. Leave clip_skip out.")
        if self.text_layers("text_encoder") < 1:
            raise UserError(f"clip_skip={self.usage.clip_skip} skips the whole text encoder.")
        is_v = self.config("scheduler").get("prediction_type") == "v_prediction"
        if self.usage.zero_terminal_snr and not is_v:
            raise UserError(
                "With zero_terminal_snr the last timestep is pure noise, and predicting that "
                "teaches nothing. Set prediction_type to v_prediction as well."
            )
