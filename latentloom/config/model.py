"""What a run trains: a base model, and which of its parameters."""

from dataclasses import KW_ONLY, fields
from typing import Annotated, Literal

from pydantic import Field

from latentloom.config.fields import Count, Positive, Share, Texts, spec
from latentloom.families.overrides import FrozenPrecision, ModelOverrides, Prediction
from latentloom.system import limits

DEFAULT_LORA_RANK, DEFAULT_BLOCK_SIZE, DEFAULT_FACTORS = 4, 8, 2
LOW_RANK = ("lora", "dora", "loha", "lokr")
ORTHOGONAL = ("boft", "oft")

# Keys that apply only to some training methods: the methods, and how a user selects one of them.
_KEYS_OF = {
    ("lora_rank", "lora_alpha"): (LOW_RANK, "model.train_with_lora=True"),
    ("lora_weights", "lora_dropout"): (("lora",), "a plain LoRA: model.train_with_lora=True"),
    ("adapter_layers",): ((*LOW_RANK, *ORTHOGONAL), "an adapter: set model.adapter"),
    ("boft_block_size", "boft_block_num"): (ORTHOGONAL, "model.adapter=boft or oft"),
    ("boft_n_butterfly_factor", "boft_dropout"): (("boft",), "model.adapter=boft"),
    ("initializer_token", "num_vectors"): (("tokens",), "model.placeholder_token"),
    ("train_vae", "from_scratch"): (("full",), "full training, with no adapter or new token"),
    ("frozen_precision",): (
        (*LOW_RANK, *ORTHOGONAL, "tokens"),
        "an adapter or a new token. For full training, there is model.trained_precision=bf16",
    ),
}


@spec
class StableDiffusion:
    """A description, not a module: an engine builds the model from it, in each rank's process."""

    model_path: str
    train_vae: bool = False
    train_text_encoder: bool = False
    train_with_lora: bool = False
    lora_rank: Count | None = None
    lora_alpha: Positive | None = None
    revision: str | None = None
    _: KW_ONLY
    base_config: str | None = None
    vae_path: str | None = None
    prediction_type: Prediction | None = None
    zero_terminal_snr: bool = False
    clip_skip: Count | None = None
    from_scratch: bool = False
    frozen_precision: FrozenPrecision | None = None
    trained_precision: Literal["fp32", "bf16"] = "fp32"
    adapter: Literal["lora", "boft", "dora", "loha", "lokr", "oft"] | None = None
    adapter_layers: Annotated[Texts, Field(min_length=1)] | None = None
    lora_weights: str | None = None
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    boft_block_size: Annotated[int, Field(ge=2)] | None = None
    boft_block_num: Count | None = None
    boft_n_butterfly_factor: Count | None = None
    boft_dropout: Share = 0.0
    placeholder_token: Annotated[str, Field(pattern=r"^\S+$")] | None = None
    initializer_token: str | None = None
    num_vectors: Annotated[Count, Field(le=limits.TOKEN_VECTORS)] | None = None

    def __post_init__(self) -> None:
        if self.train_with_lora and self.train_vae:
            raise ValueError(
                "a LoRA file cannot hold a VAE. Turn off train_vae or train_with_lora."
            )
        if self.placeholder_token and (self.has_adapter or self.train_text_encoder):
            raise ValueError("textual inversion trains the new token alone, and nothing beside it.")
        for keys, (kinds, remedy) in _KEYS_OF.items():
            for key in keys:
                if getattr(self, key) and self.kind not in kinds:
                    raise ValueError(f"{key} needs {remedy}.")
        if self.trained_precision != "fp32" and self.kind != "full":
            raise ValueError(
                "trained_precision needs full training. An adapter is small and stays in fp32, "
                "and model.frozen_precision shrinks the rest."
            )
        if self.rank > (most := limits.LOKR_RANK if self.kind == "lokr" else limits.RANK):
            raise ValueError(f"lora_rank can be {most:,} at most, not {self.rank:,}.")
        if self.boft_block_size and self.boft_block_num:
            raise ValueError("boft_block_size and boft_block_num fix each other. Give only one.")
        if self.placeholder_token and not self.initializer_token:
            raise ValueError(
                "textual inversion starts from a word for the subject, such as "
                "model.initializer_token=dog."
            )

    @property
    def kind(self) -> str:
        """An adapter's name, "tokens" for textual inversion, or "full"."""
        if self.has_adapter:
            return self.adapter or "lora"
        return "tokens" if self.placeholder_token else "full"

    @property
    def has_adapter(self) -> bool:
        return self.train_with_lora or self.adapter is not None

    @property
    def trains_text(self) -> bool:
        return self.train_text_encoder or self.kind == "tokens"

    @property
    def usage(self) -> ModelOverrides:
        return ModelOverrides(
            **{field.name: getattr(self, field.name) for field in fields(ModelOverrides)}
        )

    @property
    def rank(self) -> int:
        return self.lora_rank or DEFAULT_LORA_RANK

    @property
    def alpha(self) -> float:
        return self.lora_alpha or float(self.rank)

    @property
    def factors(self) -> int:
        return self.boft_n_butterfly_factor or (DEFAULT_FACTORS if self.kind == "boft" else 1)

    def block_size(self, width: int) -> int:
        """The OFT or BOFT block size for a layer with `width` inputs."""
        if self.boft_block_num:
            return width // self.boft_block_num
        return self.boft_block_size or DEFAULT_BLOCK_SIZE

    @property
    def new_tokens(self) -> dict[str, int]:
        """The number of vectors for each token that textual inversion adds."""
        return {self.placeholder_token: self.num_vectors or 1} if self.placeholder_token else {}
