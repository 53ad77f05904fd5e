"""Train only the vectors of a new token."""

from collections.abc import Mapping, Sequence
from typing import Any

from latentloom.adapters.changes import Adapter
from latentloom.adapters.methods.interface import Method
from latentloom.adapters.patch import WeightPatch
from latentloom.families.pretrained import PretrainedModel
from latentloom.system.errors import UserError
from latentloom.weights.files import Array


class TextualInversion(Method):
    title, hub_tag = "Textual inversion", "textual_inversion"

    @property
    def vectors(self) -> int:
        return self.config.num_vectors or 1

    def components(self, base: PretrainedModel) -> list[str]:
        return list(base.text_encoders)

    def initial_tokens(self, base: PretrainedModel) -> list[int]:
        """The token id that initializes each new vector, cycling through the initializer's ids."""
        word = self.config.initializer_token or ""
        ids = base.load_tokenizer({}).ids(word)
        if not 0 < len(ids) <= self.vectors:
            raise UserError(
                f"model.initializer_token {word!r} is {len(ids)} tokens, and model.num_vectors is "
                f"{self.vectors}. Choose a more common word, or more vectors."
            )
        return [ids[vector % len(ids)] for vector in range(self.vectors)]

    def check(self, base: PretrainedModel) -> None:
        self.initial_tokens(base)

    def written_out(self) -> dict[str, Any]:
        return {"num_vectors": self.vectors}

    def describe(self, trained: str) -> str:
        config, vectors = self.config, f"{self.vectors} vectors for " if self.vectors > 1 else ""
        return f"{vectors}the token {config.placeholder_token}, from {config.initializer_token!r}"

    def parameter_count(self, base: PretrainedModel) -> int:
        return self.vectors * sum(map(base.text_width, base.text_encoders))

    def patch(self, weights: Mapping[str, Array], source: object) -> WeightPatch:
        rows = {name.partition(".")[0]: weights[name] for name in sorted(weights)}
        return WeightPatch(adapters=[Adapter(tokens={str(self.config.placeholder_token): rows})])

    def card_code(self, components: Sequence[str]) -> list[str]:
        return [
            f'pipe.load_textual_inversion(f"{{HERE}}/learned_embeds{end}.safetensors", '
            f"tokenizer=pipe.tokenizer{end}, text_encoder=pipe.text_encoder{end})"
            for end in (component.removeprefix("text_encoder") for component in components)
        ]
