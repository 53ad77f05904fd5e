"""The ways to fine-tune a model: one class for each, found from the config."""

from latentloom.adapters.methods.full import FullFineTuning
from latentloom.adapters.methods.interface import Method
from latentloom.adapters.methods.low_rank import Dora, Loha, Lokr, Lora
from latentloom.adapters.methods.orthogonal import Boft, Oft
from latentloom.adapters.methods.textual_inversion import TextualInversion
from latentloom.config.model import StableDiffusion

_METHODS: dict[str, type[Method]] = {
    "full": FullFineTuning,
    "tokens": TextualInversion,
    "lora": Lora,
    "dora": Dora,
    "loha": Loha,
    "lokr": Lokr,
    "oft": Oft,
    "boft": Boft,
}


def method_for(config: StableDiffusion) -> Method:
    return _METHODS[config.kind](config)
