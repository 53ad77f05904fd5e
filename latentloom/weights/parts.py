"""One part of a pipeline, read from its base file with trained tensors or a LoRA laid over it."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from latentloom.errors import UserError, listing
from latentloom.weights.files import Array, WeightFile
from latentloom.weights.lora_files import Lora
from latentloom.weights.names import published_name


class PartWeights(Mapping[str, Array]):
    """Tensors by published name. `trained` and `lora` may cover other parts too."""

    def __init__(
        self,
        part: str,
        base_file: Path,
        trained: Mapping[str, Array] | None = None,
        lora: Lora | None = None,
    ) -> None:
        self.part = part
        self.base = WeightFile(base_file)
        self.base_names = {published_name(part, name): name for name in self.base}
        self._trained = trained or {}
        self._lora = lora or Lora({})
        self._changed = {name for name in self._trained if name.startswith(f"{part}.")}
        self._changed |= {f"{module}.weight" for module in self._lora.modules_of(part)}
        if strays := sorted(self._changed - {f"{part}.{name}" for name in self.base_names}):
            raise UserError(
                f"These weights match nothing in {base_file}. Use the model that they were "
                f"trained on:{listing(strays)}"
            )

    @property
    def is_changed(self) -> bool:
        return bool(self._changed)

    def __getitem__(self, name: str) -> Array:
        qualified = f"{self.part}.{name}"
        weight = self.base[self.base_names[name]]
        if qualified in self._trained:
            trained = self._trained[qualified]
            if trained.shape != weight.shape:
                raise UserError(f"The run trained another architecture: {qualified} does not fit.")
            return trained
        if qualified in self._changed:
            return self._lora.merged(qualified.removesuffix(".weight"), weight)
        return weight

    def __contains__(self, name: object) -> bool:
        return name in self.base_names

    def __iter__(self) -> Iterator[str]:
        return iter(self.base_names)

    def __len__(self) -> int:
        return len(self.base_names)
