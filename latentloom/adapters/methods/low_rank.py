"""LoRA and its relatives, which add a low-rank term to a layer's weight."""

import math
from typing import Any

from latentloom.adapters.dropout import RankDropout
from latentloom.adapters.layers import running_layers
from latentloom.adapters.methods.interface import AdapterMethod
from latentloom.adapters.start import LoraPairs, earlier_lora, random_lora
from latentloom.families.pretrained import PretrainedModel


class _LowRank(AdapterMethod):
    @property
    def gain(self) -> float:
        return self.config.alpha / self.config.rank

    def written_out(self) -> dict[str, Any]:
        return {"lora_rank": self.config.rank, "lora_alpha": self.config.alpha}

    def describe(self, trained: str) -> str:
        config = self.config
        start = f", from {config.lora_weights}" if config.lora_weights else ""
        return f"{self.title} of rank {config.rank}, alpha {config.alpha:g}, on {trained}{start}"

    def parameter_count(self, base: PretrainedModel) -> int:
        shapes = self.layers(base).values()
        return self.config.rank * sum(shape[0] + math.prod(shape[1:]) for shape in shapes)

    def peft_config(self) -> dict[str, Any]:
        return {"peft_type": "LORA", "r": self.config.rank, "lora_alpha": self.config.alpha}


class Lora(_LowRank):
    title, hub_tag, has_up_matrices = "LoRA", "lora", True
    diffusers_loads, kohya_module = True, "networks.lora"

    def first_weights(self, base: PretrainedModel, seed: int) -> LoraPairs:
        pairs = random_lora(self.layers(base), self.config.rank, seed)
        return pairs | self._earlier(base)

    def dropout(self, base: PretrainedModel, seed: int) -> RankDropout | None:
        if not self.config.lora_dropout:
            return None
        components = sum(len(down) for down, _ in self.first_weights(base, seed).values())
        return RankDropout(components, self.config.lora_dropout, seed)

    def check(self, base: PretrainedModel) -> None:
        super().check(base)
        self._earlier(base)

    def written_out(self) -> dict[str, Any]:
        return super().written_out() | {"adapter": None}  # `train_with_lora` alone means a LoRA.

    def _earlier(self, base: PretrainedModel) -> LoraPairs:
        if not self.config.lora_weights:
            return {}
        return earlier_lora(self.config, base, running_layers(base, self.components(base)))


class Dora(_LowRank):
    title, hub_tag, has_up_matrices = "DoRA", "dora", True
    uses_peft, runs_on_onnx_runtime, diffusers_loads = True, False, True

    def peft_config(self) -> dict[str, Any]:
        return super().peft_config() | {"use_dora": True}


class _Lycoris(_LowRank):
    uses_peft, runs_on_onnx_runtime, kohya_module = True, False, "lycoris.kohya"

    def peft_config(self) -> dict[str, Any]:
        return {"peft_type": self.title.upper(), "r": self.config.rank, "alpha": self.config.alpha}


class Loha(_Lycoris):
    title, hub_tag = "LoHa", "loha"

    def parameter_count(self, base: PretrainedModel) -> int:
        return 2 * super().parameter_count(base)


class Lokr(_Lycoris):
    title, hub_tag = "LoKr", "lokr"
