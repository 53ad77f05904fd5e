"""Flags that stand for config keys: --model, --data, --prompt and the like."""

from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from latentloom.config.lazy import TARGET
from latentloom.config.overrides import escaped
from latentloom.system.errors import UserError

DATASETS = "dataloader.train.dataset"


@dataclass(frozen=True)
class Shorthand:
    model: str | None = None
    data: str | None = None
    prompt: str | None = None
    size: int | None = None
    out: str | None = None
    class_data: str | None = None
    class_prompt: str | None = None
    buckets: int | None = None
    skip_bad: bool = False
    sample_prompt: list[str] | None = None

    def apply(self, config: DictConfig) -> None:
        if self.out is not None:
            config.train.output_dir = escaped(self.out)
        if self.model is not None:
            config.model.model_path = escaped(self.model)
            config.model.pop("revision", None)
        if self.sample_prompt:
            config.train.samples.prompts = list(map(escaped, self.sample_prompt))
        if self.buckets is not None:
            config.dataloader.train.buckets = self.buckets
        for dataset in datasets(config):
            if self.skip_bad:
                dataset.skip_bad = True
            if self.model is not None:
                dataset.pop("tokenizer_pretrained_folder", None)
            if self.size is not None:
                dataset.size = self.size
        self._set_data(config)

    def _set_data(self, config: DictConfig) -> None:
        flags = {
            "--data": ("instance_data_root", self.data),
            "--prompt": ("instance_prompt", self.prompt),
            "--class-data": ("class_data_root", self.class_data),
            "--class-prompt": ("class_prompt", self.class_prompt),
        }
        nodes = datasets(config)
        for flag, (key, value) in flags.items():
            if value is None:
                continue
            if len(nodes) != 1:
                raise UserError(
                    f"{flag} needs a config with one dataset, and this has {len(nodes)}. "
                    f"Set {DATASETS}[N].{key}=... instead."
                )
            if is_captioned(nodes[0]):
                if flag != "--data":
                    raise UserError(
                        f"{flag} does not apply: this config reads each image's caption from "
                        "the data. For one prompt, use the dreambooth or lora recipe."
                    )
                nodes[0].pop("foloder_name", None)
                key = "folder_name"
            nodes[0][key] = escaped(value)


def datasets(config: DictConfig) -> list[Any]:
    node = OmegaConf.select(config, DATASETS)
    nodes = node if isinstance(node, ListConfig) else [node]
    return [item for item in nodes if isinstance(item, DictConfig)]


def is_captioned(dataset: DictConfig) -> bool:
    return str(dataset.get(TARGET)).endswith("TXTDataset")
