"""The interface of a model family: all that the trainer knows of a model, without a framework."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from latentloom.families import hub, layout, licenses
from latentloom.families.objective import FlowLevels, Objective
from latentloom.families.overrides import ModelOverrides
from latentloom.families.tokenizer import Tokenizer
from latentloom.system.cache_store import key_of
from latentloom.system.digests import file_digest
from latentloom.system.errors import UserError, listing
from latentloom.system.json_files import read_object
from latentloom.weights.files import Array, Shape, StoredWeights, open_weights, shards_of

Config = dict[str, Any]
Pair = tuple[int, int]
WeightsOf = Callable[[str], Mapping[str, Array]]  # a component's tensors, by their stored names
LoraLayers = Mapping[str, tuple[Array, Array]]  # each layer's down and up matrix


class FastPath(enum.Flag):
    """Optimizations that assume an architecture. A family gets only those that it lists."""

    NONE = 0
    UNET_LAYERS = enum.auto()  # layouts and kernels for diffusers' UNet2DConditionModel
    CLIP_ATTENTION = enum.auto()  # text encoders whose attention is causal and has no mask
    ONNX_RUNTIME = enum.auto()


class Rows(NamedTuple):
    """Which rows of a fused layer belong to `module`: some of `pieces` equal pieces, in order."""

    module: str
    taken: tuple[int, ...]
    pieces: int

    def of(self, array: Array) -> Array:
        if len(self.taken) == self.pieces == 1:
            return array
        parts = np.split(array, self.pieces)
        return np.concatenate([parts[piece] for piece in self.taken])


class Published(NamedTuple):
    """A released architecture, which the benchmark fills with random weights."""

    size: int
    components: dict[str, Config]
    dtype: str = "float32"


@dataclass(frozen=True)
class PretrainedModel(ABC):
    """Each family is a subclass, and each instance is one model. See `registry.find_model`."""

    family: ClassVar[str]  # Checkpoints store it, so it never changes.
    title: ClassVar[str]  # the name shown to users, such as "SDXL"
    series: ClassVar[str]  # for model cards, such as "Stable Diffusion"
    model_class: ClassVar[str]  # the dotted name of its `FamilyModel`, which only an engine imports
    engines: ClassVar[tuple[str, ...]] = ("torch",)
    fast_paths: ClassVar[FastPath] = FastPath.NONE
    published: ClassVar[Mapping[str, Published]] = {}
    suits_cuda_graphs: ClassVar[bool] = True
    cuts_captions: ClassVar[bool] = False  # whether it drops the tokens past the tokenizer's limit
    takes_references: ClassVar[bool] = False  # whether the denoiser can be shown an image to edit
    # Its `describe_file` raises an error for other families' files, so it is asked last.
    explains_other_files: ClassVar[bool] = False
    fuses_adapters: ClassVar[bool] = False  # `lora_layers` joins layers, which only a LoRA allows.

    # Components are named after their folders in a diffusers model.
    denoiser: ClassVar[str] = "transformer"
    denoiser_title: ClassVar[str] = "transformer"
    text_encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)
    inference_only: ClassVar[tuple[str, ...]] = ()  # These have weights that training never loads.
    # The large text encoders. They are never adapted, and a run in bf16 runs and caches them in it.
    language_models: ClassVar[tuple[str, ...]] = ()
    weightless: ClassVar[tuple[str, ...]] = ("scheduler", "tokenizer")

    # Groups of layers to adapt, as patterns for the ends of their names. The first is the default.
    adapter_groups: ClassVar[Mapping[str, tuple[str, ...]]]
    sampling_steps: ClassVar[int]
    guidance: ClassVar[float]
    gpu_precision: ClassVar[str] = "fp16"  # for generating
    # By name, the scheduler configs that can replace the model's own. See `with_sampler`.
    samplers: ClassVar[Mapping[str, Config]] = {}

    name: str  # a hub name, an absolute path or "@demo"
    revision: str | None  # the commit, for a model from the hub
    folder: Path
    overrides: ModelOverrides = field(default_factory=ModelOverrides)
    file: Path | None = None  # A single-file model's weights. `folder` then has only configs.
    vae: Path | None = None  # the weights that `overrides.vae_path` names
    tokenizer: Path | None = None  # a run's own tokenizer folder, which replaces the model's
    sampler: str | None = None  # a key of `samplers`, which `index` and `config` then follow

    # Recognizing and checking

    @classmethod
    @abstractmethod
    def recognizes(cls, folder: Path, index: Config) -> bool:
        """Whether the diffusers model in `folder`, with this model_index.json, is of the family."""

    @classmethod
    def describe_file(
        cls, path: Path, overrides: ModelOverrides
    ) -> tuple[Path, ModelOverrides] | None:
        """Find a single-file model's config folder, or return None for another family's file.

        Also returns `overrides`, completed with the settings that the file itself records.
        """
        return None

    def checked(self) -> "PretrainedModel":
        """Refuse what the family cannot run, and return the model with its overrides resolved."""
        own = asdict(replace(self.overrides, frozen_precision=None))  # Every family has that one.
        if given := [key for key, value in own.items() if value]:
            raise UserError(f"{given[0]} does not apply to {self.title}. Leave it out.")
        return self

    def check_trainable(self, min_snr_gamma: float | None) -> list[str]:
        """Refuse a model that can generate but would be trained wrongly. Returns any warnings."""
        self.objective(min_snr_gamma)
        return []

    def check_method(self, trained: Collection[str]) -> None:  # noqa: B027
        """Refuse to train these components, if the family cannot."""

    @property
    def usual_sampling(self) -> tuple[int, float]:
        """The steps and the guidance to generate with, which differ for a distilled model."""
        return self.sampling_steps, self.guidance

    @property
    def license(self) -> dict[str, str]:
        """The keys about the license in the model's own card or header."""
        return licenses.of_model(self.file, self.folder)

    def with_sampler(self, name: str | None) -> "PretrainedModel":
        """The model for generating with this sampler. None keeps its own."""
        if name is not None and name not in self.samplers:
            choices = ", ".join(self.samplers) or "only its own"
            raise UserError(f"{self.title} has no sampler {name!r}. It has {choices}.")
        return replace(self, sampler=name)

    # Shapes and conditions

    @property
    @abstractmethod
    def native_size(self) -> int: ...

    @property
    @abstractmethod
    def vae_factor(self) -> int:
        """How many pixels one latent covers along each side."""

    @property
    @abstractmethod
    def latent_channels(self) -> int: ...

    @property
    def size_multiple(self) -> int:
        return self.vae_factor

    def latent_shape(self, size: int) -> tuple[int, int, int]:
        if size % (multiple := self.size_multiple):
            nearest = max(multiple, round(size / multiple) * multiple)
            raise UserError(
                f"The size must be a multiple of {multiple} for this model's VAE, and {size} is "
                f"not. Try --size {nearest}."
            )
        side = size // self.vae_factor
        return self.latent_channels, side, side

    @property
    @abstractmethod
    def text_shape(self) -> Shape:
        """The shape of a typical caption's encoding."""

    @property
    def timesteps(self) -> int:
        return int(self.config("scheduler").get("num_train_timesteps", 1000))

    def text_width(self, component: str) -> int:
        return int(self.config(component)["hidden_size"])

    @abstractmethod
    def objective(self, min_snr_gamma: float | None = None) -> Objective: ...

    def flow_objective(self, levels: FlowLevels) -> Objective:
        raise UserError(f"train.flow does not apply to {self.title}. Leave it out.")

    @abstractmethod
    def load_tokenizer(self, new_tokens: Mapping[str, int]) -> Tokenizer:
        """`new_tokens` says how many vectors each token from textual inversion has."""

    @abstractmethod
    def text_conditions(self, text: Array, length: int) -> dict[str, Array]:
        """One caption's tokens or encoding, extended to `length`, as "text", plus any mask.

        All captions in a step are extended to one length, which must not change their losses.
        """

    def image_conditions(self, original: Pair, corner: Pair, crop: Pair) -> dict[str, Array]:
        """What the denoiser is told about an image's size and its crop. Each pair is (x, y)."""
        return {}

    def runs_layer(self, name: str) -> bool:
        """Whether the loss depends on the layer with this qualified name."""
        return True

    # Reading

    @classmethod
    def weighted(cls) -> tuple[str, ...]:
        """Every component that can have weights."""
        return cls.denoiser, "vae", *cls.text_encoders, *cls.inference_only

    @property
    def components(self) -> tuple[str, ...]:
        """The components that training can load."""
        return self.denoiser, "vae", *self.text_encoders

    @property
    def index(self) -> Config:
        return read_object(layout.index_in(self.folder))

    def has(self, component: str) -> bool:
        return bool(self.index.get(component, [None])[0]) and (self.folder / component).is_dir()

    def folder_of(self, component: str) -> Path:
        return (self.tokenizer if component == "tokenizer" else None) or self.folder / component

    def config(self, component: str) -> Config:
        return read_object(self.folder / component / layout.config_name(component))

    def weights(self, component: str) -> StoredWeights:
        return open_weights(self.weight_file(component))

    def weight_file(self, component: str) -> Path:
        """The component's weight file, or the index file if the weights are sharded."""
        if own := (self.vae if component == "vae" else None) or self.file:
            return own
        return layout.require_weight_file(self.folder / component, component)

    def weight_files(self, component: str) -> list[Path]:
        return shards_of(self.weight_file(component))

    @classmethod
    def stored_name(cls, component: str, name: str) -> str:
        """The name that checkpoints give a tensor or module, however a library spells it."""
        return name

    def download(self) -> None:
        """Fetch the weights of a model that was found without them."""
        if self.revision:
            hub.locate(self.name, self.revision, self.weighted())
            self.require_weights()

    def require_weights(self) -> None:
        for component in self.components:
            if missing := [file for file in self.weight_files(component) if not file.exists()]:
                raise UserError(f"Weights are missing. Download them again:{listing(missing)}")

    def as_arguments(self) -> dict[str, Any]:
        """The arguments of `generate` that find this model again without asking the hub."""
        vae = self.vae and (self.vae.parent if self.vae.suffix == ".json" else self.vae)
        return asdict(self.overrides) | {
            "model": str(self.file or self.folder),
            "base_config": str(self.folder) if self.file else None,
            "vae_path": vae and str(vae),
        }

    # Digests are cache keys and identify a run, so the inputs to each must never change.

    def digest(self, component: str) -> str:
        """A hash of a component's weights and of the settings that affect its output."""
        settings = sorted(x for x in self.config(component).items() if not x[0].startswith("_"))
        if component in self.weightless:
            return key_of(settings, None)
        return key_of(settings, *map(file_digest, self.weight_files(component)))

    def text_digest(self) -> str:
        """A hash of everything that turns tokens into their encoding."""
        return key_of(*map(self.digest, self.text_encoders))

    @classmethod
    def tokenizer_files(cls, folder: Path) -> list[Path]:
        # Windows compares paths without case, which would change the digest.
        return sorted((file for file in folder.glob("*") if file.is_file()), key=str)

    @classmethod
    def tokenizer_digest(cls, folder: Path) -> str:
        return key_of(*map(file_digest, cls.tokenizer_files(folder)))[:16]

    # File formats. Every family has diffusers' folders and adapters, and may add these.

    def adapter_names(self, modules: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yield (name, module) for each name that another trainer may give one of `modules`."""
        return ((module, module) for module in modules)

    def fused_layers(self, name: str) -> list[Rows]:
        """The modules that another trainer's layer holds, if `adapter_names` lacks its name."""
        return []

    @classmethod
    def lora_layers(cls, layers: LoraLayers) -> LoraLayers | None:
        """A LoRA's layers under names that both diffusers and ComfyUI load, if there are such."""
        return None

    def kohya_names(self, modules: Iterable[str]) -> dict[str, str]:
        """The name of each of `modules` in a LoRA file for the image UIs."""
        raise self._no_format("kohya")

    def kohya_header(self, title: str) -> dict[str, str]:
        """The metadata that describes the base model in a LoRA file for the image UIs."""
        raise self._no_format("kohya")

    def write_single_file(self, out: Path, weights_of: WeightsOf, dtype: str | None) -> None:
        raise self._no_format("single-file")

    def write_beside_single_file(self, file: Path) -> list[Path]:
        """Write any further files that the image UIs need for `file`, and return them."""
        return []

    def write_for_onediff(self, out: Path, weights_of: WeightsOf, dtype: str | None) -> None:
        """Add the weights to a folder that already has the model's configs."""
        raise self._no_format("onediff")

    @classmethod
    def card_loading(cls, source: str) -> list[str]:
        """Lines of a model card's example that load `pipe` from the expression `source`."""
        # Without a dtype, transformers loads the text encoders in another precision than the rest.
        dtype = "bfloat16" if cls.gpu_precision == "bf16" else "float32"
        load = f"pipe = DiffusionPipeline.from_pretrained({source}, dtype=torch.{dtype})"
        return ["from diffusers import DiffusionPipeline", "", load]

    @classmethod
    def card_code(cls, new_tokens_in: Iterable[str], overrides: ModelOverrides) -> list[str]:
        """Lines of a model card's example that make a stock `pipe` behave as in training."""
        return []

    @classmethod
    def write_descriptions(cls, folder: Path, components: Mapping[str, Config]) -> None:
        """Write a model folder with these configs and no weights. See `published`."""
        raise NotImplementedError

    def _no_format(self, name: str) -> UserError:
        return UserError(f"--format {name} is not supported for {self.title}. Use diffusers.")
