"""The datasets that a config can name: their settings only. `corpus.py` opens them."""

from dataclasses import field, replace
from typing import Annotated, Any, Literal

from PIL import ImageColor
from pydantic import AfterValidator, BeforeValidator, Field

from latentloom.config.fields import (
    Count,
    Natural,
    NonNegative,
    Positive,
    Prompt,
    Share,
    Side,
    Texts,
    as_list,
    spec,
)
from latentloom.system.errors import UserError


def _clip_only(tokenizer: Any) -> Any:
    name = getattr(tokenizer, "__name__", str(tokenizer)).rpartition(".")[2]
    if tokenizer is not None and name not in (
        "CLIPTokenizer",
        "CLIPTokenizerFast",
        "AutoTokenizer",
    ):
        raise ValueError(f"the text encoder needs CLIPTokenizer, not {name}.")
    return tokenizer


def color(name: str) -> str:
    """Normalize a color to #rrggbb, because the value is part of the cache key."""
    return "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(name))


TokenizerClass = Annotated[Any, AfterValidator(_clip_only)]
# [folder] or [repository, subfolder]
TokenizerFolder = Annotated[Texts, Field(min_length=1, max_length=2)]


@spec
class _Common:
    # These fields are keyword-only, so that each dataset's own arguments keep LiBai's order.
    weight: Positive | None = field(default=None, kw_only=True)
    split: str | None = field(default=None, kw_only=True)
    image_column: str | None = field(default=None, kw_only=True)
    skip_bad: bool = field(default=False, kw_only=True)
    background: Annotated[str, AfterValidator(color)] = field(default="#ffffff", kw_only=True)
    crop_positions: Count | None = field(default=3, kw_only=True)
    flip: bool = field(default=False, kw_only=True)
    caption_dropout: Share = field(default=0.0, kw_only=True)
    shuffle_tags: bool = field(default=False, kw_only=True)
    keep_tokens: Natural = field(default=0, kw_only=True)
    templates: Literal["object", "style"] | None = field(default=None, kw_only=True)
    masks: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.keep_tokens and not self.shuffle_tags:
            raise ValueError("keep_tokens needs shuffle_tags=True.")


@spec
class TXTDataset(_Common):
    """Captioned images, in any of the layouts of docs/data.md."""

    folder_name: str | None = None
    tokenizer: TokenizerClass = None
    tokenizer_pretrained_folder: TokenizerFolder | None = None
    thres: float = 0.2  # LiBai accepts it and never reads it.
    size: Side = 512
    center_crop: bool = False
    foloder_name: str | None = None  # LiBai's spelling
    caption_column: str | None = field(default=None, kw_only=True)
    caption_per_line: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folder_name and self.foloder_name:
            raise ValueError("folder_name and foloder_name are one setting. Give only one.")

    @property
    def path(self) -> str:
        return _required(self.folder_name or self.foloder_name, "--data", "folder_name")

    @property
    def prompts(self) -> tuple[None]:
        """The prompt for each row of a sample. None stands for the image's own caption."""
        return (None,)

    @property
    def loss_weights(self) -> tuple[float, ...]:
        return (1.0,)


@spec
class DreamBoothDataset(_Common):
    """Images of one subject with one prompt, each optionally paired with a class image."""

    instance_data_root: str | None = None
    instance_prompt: Prompt | None = None
    tokenizer: TokenizerClass = None
    tokenizer_pretrained_folder: TokenizerFolder | None = None
    class_data_root: str | None = None
    class_prompt: Prompt | None = None
    size: Side = 512
    center_crop: bool = False
    prior_loss_weight: NonNegative | None = None
    num_class_images: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("class_prompt", "prior_loss_weight", "num_class_images"):
            if not self.class_data_root and getattr(self, name) not in (None, ""):
                raise ValueError(f"{name} needs class images. Pass --class-data FOLDER.")

    @property
    def path(self) -> str:
        return _required(self.instance_data_root, "--data", "instance_data_root")

    @property
    def prompts(self) -> tuple[str, ...]:
        instance = _required(self.instance_prompt, "--prompt", "instance_prompt")
        if not self.class_data_root:
            return (instance,)
        return instance, _required(self.class_prompt, "--class-prompt", "class_prompt")

    @property
    def loss_weights(self) -> tuple[float, ...]:
        if not self.class_data_root:
            return (1.0,)
        # The loss is a mean over both rows. Doubling makes it instance + weight x class.
        return 2.0, 2 * (1.0 if self.prior_loss_weight is None else self.prior_loss_weight)


Dataset = TXTDataset | DreamBoothDataset


def crop_places(dataset: Dataset) -> int | None:
    return 1 if dataset.center_crop else dataset.crop_positions


def held_out(dataset: Dataset, path: str) -> Dataset:
    """A dataset of the held-out images at `path`, read like `dataset` but with no class images."""
    common: dict[str, Any] = {"weight": None, "split": None, "caption_dropout": 0.0}
    common["masks"] = dataset.masks if dataset.masks in ("alpha", "masklabel") else None
    if isinstance(dataset, TXTDataset):
        return replace(dataset, folder_name=path, foloder_name=None, **common)
    keys = ("class_data_root", "class_prompt", "prior_loss_weight", "num_class_images")
    common.update(dict.fromkeys(keys))
    return replace(dataset, instance_data_root=path, **common)


def _known_datasets(value: Any) -> Any:
    for item in (items := as_list(value)):
        if not isinstance(item, Dataset):
            raise ValueError(f"{type(item).__name__} is not a TXTDataset or a DreamBoothDataset.")
    return items


@spec
class TrainLoader:
    """The training datasets, whose samples are shuffled together."""

    dataset: Annotated[list[Dataset], BeforeValidator(_known_datasets), Field(min_length=1)]
    num_workers: Natural = 4
    buckets: Count | None = None
    shuffle_shards: Count = 8
    shard_cache_gb: Positive = 50.0
    max_bad_share: Share = 0.01

    def __post_init__(self) -> None:
        if len({(d.size, len(d.loss_weights)) for d in self.dataset}) > 1:
            raise ValueError("all datasets need one size, and class images in all or in none.")
        if len({d.weight is None for d in self.dataset}) > 1:
            raise ValueError("give every dataset a weight, or none of them.")

    @property
    def size(self) -> int:
        return self.dataset[0].size

    @property
    def rows_per_sample(self) -> int:
        return len(self.dataset[0].loss_weights)


def _required(value: str | None, flag: str, key: str) -> str:
    if not value:
        raise UserError(f"The dataset has no {key}. Pass {flag}, or try --demo.")
    return value
