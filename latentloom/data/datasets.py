"""The datasets that a config can name. Each says which rows a sample has, and decodes nothing."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from latentloom.config.fields import Count, Natural, NonNegative, spec
from latentloom.data.folders import IMAGE_SUFFIXES, list_captioned, list_images
from latentloom.errors import UserError


def _clip_only(tokenizer: Any) -> Any:
    name = getattr(tokenizer, "__name__", str(tokenizer)).rpartition(".")[2]
    if tokenizer is not None and name not in (
        "CLIPTokenizer",
        "CLIPTokenizerFast",
        "AutoTokenizer",
    ):
        raise ValueError(f"the text encoder needs CLIPTokenizer, not {name}.")
    return tokenizer


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


TokenizerClass = Annotated[Any, AfterValidator(_clip_only)]
# [folder] or [repository, subfolder]
TokenizerFolder = Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1, max_length=2)]


@dataclass(frozen=True)
class Row:
    image: Path
    caption: str
    weight: float = 1.0


@spec
class TXTDataset:
    """Pictures, each with a caption in a .txt file of the same name."""

    folder_name: str | None = None
    tokenizer: TokenizerClass = None
    tokenizer_pretrained_folder: TokenizerFolder | None = None
    thres: float = 0.2  # LiBai accepts it and never reads it.
    size: Count = 512
    center_crop: bool = False
    foloder_name: str | None = None  # LiBai's spelling

    def __post_init__(self) -> None:
        if self.folder_name and self.foloder_name:
            raise ValueError("folder_name and foloder_name are one setting. Give only one.")

    @cached_property
    def all_rows(self) -> list[Row]:
        folder = _image_folder(self.folder_name or self.foloder_name, "--data", "folder_name")
        return [Row(image, caption) for image, caption in list_captioned(folder)]

    def __len__(self) -> int:
        return len(self.all_rows)

    @property
    def rows_per_sample(self) -> int:
        return 1

    def rows(self, visit: int) -> list[Row]:
        return [self.all_rows[visit % len(self)]]


@spec
class DreamBoothDataset:
    """Pictures of one subject under one prompt, each optionally paired with one of its class."""

    instance_data_root: str | None = None
    instance_prompt: str | None = None
    tokenizer: TokenizerClass = None
    tokenizer_pretrained_folder: TokenizerFolder | None = None
    class_data_root: str | None = None
    class_prompt: str | None = None
    size: Count = 512
    center_crop: bool = False
    prior_loss_weight: NonNegative | None = None
    num_class_images: Count | None = None

    def __post_init__(self) -> None:
        for name in ("class_prompt", "prior_loss_weight", "num_class_images"):
            if not self.class_data_root and getattr(self, name) not in (None, ""):
                raise ValueError(f"{name} needs class images. Pass --class-data FOLDER.")

    @cached_property
    def _instance_rows(self) -> list[Row]:
        folder = _image_folder(self.instance_data_root, "--data", "instance_data_root")
        prompt = _required(self.instance_prompt, "--prompt", "instance_prompt")
        return [Row(image, prompt, self.rows_per_sample) for image in list_images(folder)]

    @cached_property
    def class_rows(self) -> list[Row]:
        if not self.class_data_root:
            return []
        prompt = _required(self.class_prompt, "--class-prompt", "class_prompt")
        folder = Path(self.class_data_root)
        if not self.num_class_images:
            folder = _image_folder(self.class_data_root, "--class-data", "class_data_root")
        # The loss is a mean over both rows. Doubling makes it instance + weight x class.
        weight = 2 * (1.0 if self.prior_loss_weight is None else self.prior_loss_weight)
        return [Row(image, prompt, weight) for image in list_images(folder)]

    @property
    def all_rows(self) -> list[Row]:
        return self._instance_rows + self.class_rows

    @property
    def missing_class_images(self) -> int:
        return max(0, (self.num_class_images or 0) - len(self.class_rows))

    def __len__(self) -> int:
        return max(len(self._instance_rows), len(self.class_rows), self.num_class_images or 0)

    @property
    def rows_per_sample(self) -> int:
        return 2 if self.class_data_root else 1

    def rows(self, visit: int) -> list[Row]:
        """`visit` counts on across epochs, so the shorter list is used evenly."""
        return [rows[visit % len(rows)] for rows in (self._instance_rows, self.class_rows) if rows]


Dataset = TXTDataset | DreamBoothDataset


def _known_datasets(value: Any) -> Any:
    for item in (items := _as_list(value)):
        if not isinstance(item, Dataset):
            raise ValueError(f"{type(item).__name__} is not a TXTDataset or a DreamBoothDataset.")
    return items


@spec
class TrainLoader:
    """Datasets, joined end to end and shuffled together."""

    dataset: Annotated[list[Dataset], BeforeValidator(_known_datasets), Field(min_length=1)]
    num_workers: Natural = 4

    def __post_init__(self) -> None:
        if len({(d.size, d.rows_per_sample) for d in self.dataset}) > 1:
            raise ValueError("all datasets need one size, and class images in all or in none.")

    def __len__(self) -> int:
        return sum(map(len, self.dataset))

    @property
    def size(self) -> int:
        return self.dataset[0].size

    @property
    def rows_per_sample(self) -> int:
        return self.dataset[0].rows_per_sample


def _required(value: str | None, flag: str, key: str) -> str:
    if not value:
        raise UserError(f"The dataset has no {key}. Pass {flag}, or try --demo.")
    return value


def _image_folder(path: str | None, flag: str, key: str) -> Path:
    folder = Path(_required(path, flag, key))
    if not folder.is_dir():
        raise UserError(f"{key} is {folder}, which is not a folder. Pass {flag} FOLDER.")
    if not list_images(folder):
        kinds = ", ".join(sorted(IMAGE_SUFFIXES))
        raise UserError(f"{folder} has no pictures ({kinds}). Pass another folder to {flag}.")
    return folder
