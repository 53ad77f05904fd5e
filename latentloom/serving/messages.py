"""The request and response bodies. No field can name a file."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from latentloom import demo
from latentloom.inference.generator import Sampling
from latentloom.serving.server_config import BASE, ServerConfig

SEEDS = 2**53  # JavaScript represents integers exactly only up to this.
Format = Literal["png", "jpeg", "webp"]


class Generation(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    prompt: str
    model: str = Field(BASE, description="An id from /v1/models")
    n: int = 1
    size: str = Field(
        "auto",
        pattern=r"^(auto|[1-9][0-9]{0,5}x[1-9][0-9]{0,5})$",
        description="WIDTHxHEIGHT, or auto for the model's own",
    )
    seed: int | None = Field(
        None, ge=0, lt=SEEDS, description="Of the first image; the next count up. Default: any"
    )
    steps: int
    guidance: float
    negative_prompt: str = ""
    output_format: Format = "png"
    response_format: Literal["b64_json", "url"] | None = Field(
        None, description="Default: b64_json, or url under a name of DALL-E, as at OpenAI"
    )
    quality: str = Field("", description="No effect")
    style: str = Field("", description="No effect")
    user: str = Field("", description="No effect")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        """OpenAI's clients send null for a default."""
        return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body

    @property
    def wants_urls(self) -> bool:
        usual = "url" if self.model.startswith("dall-e-") else "b64_json"
        return (self.response_format or usual) == "url"

    def sampling(self) -> Sampling:
        width, height = (None, None) if self.size == "auto" else map(int, self.size.split("x"))
        return Sampling(self.steps, width, self.guidance, height=height)


def generation_for(server_config: ServerConfig) -> type[Generation]:
    """The request model with this server's limits and defaults, so that OpenAPI shows them."""
    limits = server_config.limits
    usual_steps, usual_guidance = demo.usual_sampling(server_config.base)
    text = Field(max_length=limits.prompt_length)

    class ImageRequest(Generation):
        prompt: Annotated[str, text]
        negative_prompt: Annotated[str, text] = ""
        n: int = Field(1, ge=1, le=limits.count)
        steps: int = Field(min(usual_steps, limits.steps), ge=1, le=limits.steps)
        guidance: float = Field(usual_guidance, ge=1, le=100)

    return ImageRequest


class Picture(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    seed: int
    blanked: bool = Field(description="Whether the model's safety checker made it black")


class Pictures(BaseModel):
    created: int
    data: list[Picture]
    output_format: Format
    ignored: list[str] = Field(description="The request's fields that had no effect")


class Model(BaseModel):
    id: str
    created: int
    object: Literal["model"] = "model"
    owned_by: str = "latentloom"


class Models(BaseModel):
    data: list[Model]
    object: Literal["list"] = "list"


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    waiting: int = Field(description="Requests that have been accepted and not answered")
    batches: int
    pictures: int
