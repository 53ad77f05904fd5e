"""What a run trains: a base model, and which of its parameters."""

from latentloom.config.fields import Count, Positive, spec

DEFAULT_LORA_RANK = 4
LORA_PROJECTIONS = {
    "unet": (".to_q", ".to_k", ".to_v", ".to_out.0"),
    "text_encoder": (".q_proj", ".k_proj", ".v_proj", ".out_proj"),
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

    def __post_init__(self) -> None:
        if not self.train_with_lora and (self.lora_rank or self.lora_alpha):
            raise ValueError("lora_rank and lora_alpha need model.train_with_lora=True.")
        if self.train_with_lora and self.train_vae:
            raise ValueError(
                "a LoRA file cannot hold a VAE. Turn off train_vae or train_with_lora."
            )

    @property
    def trained_parts(self) -> list[str]:
        wanted = {"unet": True, "text_encoder": self.train_text_encoder, "vae": self.train_vae}
        return [part for part, is_trained in wanted.items() if is_trained]

    @property
    def rank(self) -> int:
        return self.lora_rank or DEFAULT_LORA_RANK

    @property
    def alpha(self) -> float:
        return self.lora_alpha or float(self.rank)
