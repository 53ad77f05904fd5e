"""The datasets that a config can name: their settings only. `corpus.py` opens them."""

from dataclasses import field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from PIL import ImageColor
from pydantic import AfterValidator, BeforeValidator, Field

from latentloom.config.embedded import embedded_only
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
from latentloom.system import limits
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
    references: str | None = field(default=None, kw_only=True)
    caption_column: str | None = field(default=None, kw_only=True)
    caption_per_line: bool = field(default=False, kw_only=True)
    trigger: Annotated[Prompt, Field(pattern=r"\S")] | None = field(default=None, kw_only=True)
    default_caption: Prompt | None = field(default=None, kw_only=True)
    repeats: Annotated[Count, Field(le=limits.REPEATS)] | None = field(default=None, kw_only=True)
    source: Annotated[Any, AfterValidator(embedded_only)] = field(default=None, kw_only=True)

    if TYPE_CHECKING:  # Each dataset declares these itself, at LiBai's positions.
        class_data_root: str | None = field(default=None, kw_only=True)
        class_prompt: str | None = field(default=None, kw_only=True)
        prior_loss_weight: float | None = field(default=None, kw_only=True)
        num_class_images: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.keep_tokens and not self.shuffle_tags:
            raise ValueError("keep_tokens needs shuffle_tags=True.")
        if self.references and self.class_path:
            raise ValueError("class images have no references. Leave one of the two out.")
        for name in ("class_prompt", "prior_loss_weight", "num_class_images"):
            if not self.class_path and getattr(self, name) not in (None, ""):
                raise ValueError(f"{name} needs class images. Pass --class-data FOLDER.")

    @property
    def class_path(self) -> str | None:
        return self.class_data_root

    @property
    def loss_weights(self) -> tuple[float, ...]:
        if not self.class_path:
            return (1.0,)
        # The loss is a mean over both rows. Doubling makes it instance + weight x class.
        return 2.0, 2 * (1.0 if self.prior_loss_weight is None else self.prior_loss_weight)

    @property
    def fallback_captions(self) -> tuple[str | None, str | None]:
        """The caption of an image that has none, and that of a class image that has none."""
        return self.default_caption or self.trigger, self.class_prompt


@spec
class TXTDataset(_Common):
    """Captioned images, in any of the layouts of docs/data.md."""

    folder_name: str | None = None
    tokenizer: TokenizerClass = None
    tokenizer_pretrained_folder: TokenizerFolder | None = None
    thres: float = 0.2  # LiBai accepts it and never reads it.
    size: Side | None = 512  # None for the model's native size
    center_crop: bool = False
    foloder_name: str | None = None  # LiBai's spelling
    kohya_root: bool = field(default=False, kw_only=True)
    class_data_root: str | None = field(default=None, kw_only=True)
    class_prompt: Prompt | None = field(default=None, kw_only=True)
    prior_loss_weight: NonNegative | None = field(default=None, kw_only=True)
    num_class_images: Count | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folder_name and self.foloder_name:
            raise ValueError("folder_name and foloder_name are one setting. Give only one.")
        if self.source and (self.folder_name or self.foloder_name):
            raise ValueError("source and folder_name both give the images. Set only one.")
        if self.num_class_images and not self.class_prompt:
            raise ValueError("num_class_images needs a prompt to generate from: --class-prompt.")

    @cached_property
    def kohya_folders(self) -> dict[str, str]:
        root = self.folder_name or self.foloder_name
        return kohya_folders(root) if self.kohya_root and root else {}

    @property
    def path(self) -> str:
        own = self.source or self.kohya_folders.get("img") or self.folder_name or self.foloder_name
        return _required(own, "--data", "folder_name")

    @property
    def class_path(self) -> str | None:
        return self.class_data_root or self.kohya_folders.get("reg")

    @property
    def prompts(self) -> tuple[str | None, ...]:
        """The prompt for each row of a sample. None stands for the image's own caption."""
        return (None,) * len(self.loss_weights)


@spec
class DreamBoothDataset(_Common):
    """Images of one subject with one prompt or their captions, and optional class images."""

    instance_data_root: str | None = None
    instance_prompt: Prompt | None = None
    tokenizer: TokenizerClass = None
    tokenizer_pretrained_folder: TokenizerFolder | None = None
    class_data_root: str | None = None
    class_prompt: Prompt | None = None
    size: Side | None = 512  # None for the model's native size
    center_crop: bool = False
    prior_loss_weight: NonNegative | None = None
    num_class_images: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source and self.instance_data_root:
            raise ValueError("source and instance_data_root both give the images. Set only one.")

    @property
    def path(self) -> str:
        return _required(self.source or self.instance_data_root, "--data", "instance_data_root")

    @property
    def prompts(self) -> tuple[str | None, ...]:
        instance = self.instance_prompt or None
        if not self.class_data_root:
            return (instance,)
        return instance, _required(self.class_prompt, "--class-prompt", "class_prompt")


Dataset = TXTDataset | DreamBoothDataset


def kohya_folders(root: str) -> dict[str, str]:
    """The `img` and `reg` folders that kohya's GUI makes under `root`, if it has an `img`."""
    folders = (Path(root).expanduser() / name for name in ("img", "reg"))
    found = {x.name: str(x) for x in folders if x.is_dir() and any(x.iterdir())}
    return found if "img" in found else {}


def crop_places(dataset: Dataset) -> int | None:
    return 1 if dataset.center_crop else dataset.crop_positions


def held_out(dataset: Dataset, path: str) -> Dataset:
    """A dataset of the held-out images at `path`, read like `dataset` but with no class images."""
    common: dict[str, Any] = {"weight": None, "split": None, "caption_dropout": 0.0}
    common["masks"] = dataset.masks if dataset.masks in ("alpha", "masklabel") else None
    keys = ("class_data_root", "class_prompt", "prior_loss_weight", "num_class_images")
    common.update(dict.fromkeys((*keys, "source", "repeats")))
    if isinstance(dataset, TXTDataset):
        return replace(dataset, folder_name=path, foloder_name=None, kohya_root=False, **common)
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
        if len({bool(d.references) for d in self.dataset}) > 1:
            raise ValueError("give every dataset references, or none of them.")
        if len({d.weight is None for d in self.dataset}) > 1:
            raise ValueError("give every dataset a weight, or none of them.")

    @property
    def size(self) -> int:
        """The training resolution. Call `at_native_size` first if the datasets may have none."""
        assert self.dataset[0].size
        return self.dataset[0].size

    def at_native_size(self, size: int) -> "TrainLoader":
        return replace(self, dataset=[replace(dataset, size=size) for dataset in self.dataset])

    @property
    def rows_per_sample(self) -> int:
        return len(self.dataset[0].loss_weights)


def _required(value: str | None, flag: str, key: str) -> str:
    if not value:
        raise UserError(f"The dataset has no {key}. Pass {flag}, or try --demo.")
    return value
