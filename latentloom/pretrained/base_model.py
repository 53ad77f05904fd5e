"""A Stable Diffusion folder, and the facts about it that need no weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentloom.errors import UserError
from latentloom.json_files import read_json
from latentloom.pretrained import hub, layout

USUAL_LATENT_SCALE = 0.18215  # what a VAE whose config is silent uses


@dataclass(frozen=True)
class BaseModel:
    name: str  # a hub name, an absolute path or "@demo"
    revision: str | None  # the commit, for a model from the hub
    folder: Path

    @classmethod
    def find(cls, name: str, revision: str | None = None, *, weights: bool = True) -> "BaseModel":
        folder = hub.locate(name, revision, weights=weights)
        if hub.is_local(name):
            model = cls(name if name.startswith("@") else str(folder), None, folder)
        else:
            model = cls(name, folder.name, folder)
        model._check_architecture()
        if weights or model.revision is None:
            for part in layout.TRAINABLE_PARTS:
                model.weight_file(part)
        return model

    @property
    def index(self) -> dict[str, Any]:
        return dict(read_json(self.folder / layout.INDEX))

    def has(self, part: str) -> bool:
        return bool(self.index.get(part, [None])[0]) and (self.folder / part).is_dir()

    def config(self, part: str) -> dict[str, Any]:
        file = "scheduler_config.json" if part == "scheduler" else "config.json"
        return dict(read_json(self.folder / part / file))

    def weight_file(self, part: str) -> Path:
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

    @property
    def text_width(self) -> int:
        return int(self.config("text_encoder").get("hidden_size", 512))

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
                f"{self.name} has no {layout.INDEX}, so it is not a whole diffusers model. "
                "Give a base model; a LoRA goes to --adapter."
            )
        index = self.index
        usable = (
            all(part in index for part in layout.TRAINABLE_PARTS) and "text_encoder_2" not in index
        )
        if not usable or self.config("unet").get("in_channels", 4) != self.latent_shape(512)[0]:
            raise UserError(
                f"{self.name} is a {index.get('_class_name')}. Only text-to-image models of "
                "Stable Diffusion 1.x and 2.x are supported."
            )
