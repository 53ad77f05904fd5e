"""Everything that a step needs, random draws included, as NumPy arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from latentloom.adapters.dropout import BlockDropout
from latentloom.data.encodings import Encodings, Unencoded
from latentloom.data.images import Facts, Size, facts_of
from latentloom.data.rows import Row, Rows
from latentloom.data.sources.folder import Folder
from latentloom.data.views import View
from latentloom.families.clip_tokenizer import Tokenizers, tiled
from latentloom.families.ddpm import NoiseSchedule
from latentloom.system.errors import BadSample, UserError, listing
from latentloom.system.randomness import Stream
from latentloom.weights.files import Array

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Batch(NamedTuple):
    """Arrays in the core, tensors in an engine. Rows come first; a sample's rows are adjacent."""

    image: Any  # [rows, 3, height, width] from -1 to 1; or if cached, the posterior's mean and std
    text: Any  # [rows, chunks, length] tokens; or if cached, with their encodings on a last axis
    timestep: Any  # [rows]
    noise: Any  # [rows, *latent shape]
    posterior_noise: Any  # likewise
    a: Any  # This and the rest are [rows, 1, 1, 1]. See `Coefficients`.
    s: Any
    c_z: Any
    c_noise: Any
    weight: Any  # With masks, [rows, 1, *latent size].
    sizes: Any = None  # [rows, 6], for SDXL. See `View.conditioning`.
    kept: Any = None  # BOFT's dropout, the same in every row. See `BlockDropout`.

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        return Batch(*(None if x is None else function(x) for x in self))

    def split(self, pieces: int) -> list["Batch"]:
        rows = len(self.text) // pieces
        return [self.map(itemgetter(slice(i * rows, (i + 1) * rows))) for i in range(pieces)]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """What a graph is specific to."""
        return tuple(self.image.shape), tuple(self.text.shape)


class Loaded(NamedTuple):
    """One rank's rows for one step, as far as a loader's thread can take them."""

    step: int
    rows: list[Batch]  # each a single row, whose image and text may be `Unencoded`
    faults: list[str]  # one for each sample that was replaced

    @property
    def chunks(self) -> int:
        texts = (row.text for row in self.rows)
        return max(len(text.input if isinstance(text, Unencoded) else text) for text in texts)


@dataclass(frozen=True)
class Batches:
    rows: Rows
    tokenizer: Tokenizers
    schedule: NoiseSchedule
    latent_channels: int
    vae_factor: int
    encodings: Encodings
    tells_sizes: bool = False
    is_masked: bool = False
    min_snr_gamma: float | None = None
    noise_offset: float = 0.0
    dropout: BlockDropout | None = None
    spreads_timesteps: bool = False  # evenly and not at random, for a steadier validation loss

    def at(self, positions: Sequence[int]) -> Batch:
        loaded = self.load(positions)
        return self.stack(loaded, loaded.chunks)

    def load(self, positions: Sequence[int]) -> Loaded:
        loaded = Loaded(positions[0] // self.rows.global_batch, [], [])
        for position in positions:
            for row in self.rows.at(position):
                self._load_or_replace(row, loaded)
        return loaded

    def stack(self, loaded: Loaded, chunks: int) -> Batch:
        complete, kept = self.encodings.complete, self.dropout and self.dropout.kept(loaded.step)
        rows = [
            r._replace(image=complete(r.image), text=tiled(complete(r.text), chunks), kept=kept)
            for r in loaded.rows
        ]
        self.encodings.tick()
        return Batch(*(None if x[0] is None else np.stack(x) for x in zip(*rows, strict=True)))

    def latent_key(self, facts: Facts, view: View) -> str:
        return self.encodings.key("vae", facts.digest, view)

    def text_key(self, tokens: Array) -> str:
        return self.encodings.key("text_encoder", tokens.tobytes())

    def image(self, row: Row, content: bytes | None = None) -> tuple[Array | Unencoded, Size]:
        """With the image's own size.

        Without `content`, the file is read only if the survey's facts find no entry.
        """
        source, survey = row.images.source, row.images.survey
        is_cached = self.encodings.covers("vae")
        if content is None and survey and is_cached:
            facts = survey.facts(row.sample)
            key = self.latent_key(facts, row.view(facts.size))
            if (found := self.encodings.get(key)) is not None:
                return found, facts.size
        content = source.read(row.sample).image if content is None else content
        facts = facts_of(content)  # Afresh: an entry must never outlive an edit of its file.
        view = row.view(facts.size)
        if not is_cached:
            return view.pixels(content), facts.size
        if (found := self.encodings.get(key := self.latent_key(facts, view))) is not None:
            return found, facts.size
        return Unencoded("vae", key, view.pixels(content), source.name(row.sample)), facts.size

    def pixels_or_latent(self, row: Row) -> Array | Unencoded:
        return self.image(row)[0]

    def text(self, caption: str) -> Array | Unencoded:
        tokens = self.tokenizer(caption)
        if not self.encodings.covers("text_encoder"):
            return tokens
        found = self.encodings.get(key := self.text_key(tokens))
        return Unencoded("text_encoder", key, tokens, repr(caption)) if found is None else found

    def _load_or_replace(self, wanted: Row, loaded: Loaded) -> None:
        faults = []
        for row in wanted.candidates():
            try:
                loaded.rows.append(self._load(row))
            except BadSample as error:
                faults.append(f"{row.images.source.name(row.sample)} {error}")
            else:
                loaded.faults.extend(faults[:1])
                return
        raise UserError(f"No usable sample was found in {len(faults)} tries:{listing(faults)}")

    def _load(self, row: Row) -> Batch:
        source = row.images.source
        if isinstance(source, Folder):
            content, captions = None, source.entries[row.sample].captions
        else:
            content, captions = source.read(row.sample)
        if not (captions or row.dataset.prompts[row.number]):
            raise BadSample("has no caption")
        # Stored runs resume on this order of draws: add new ones at the end.
        rng = row.rng(Stream.NOISE)
        timestep = int(rng.integers(len(self.schedule)))
        width, height = (side // self.vae_factor for side in row.shape)
        noises = rng.standard_normal((2, self.latent_channels, height, width), np.float32)
        if self.noise_offset:
            noises[0] += self.noise_offset * rng.standard_normal((self.latent_channels, 1, 1))
        if self.spreads_timesteps:
            timestep = int((0.5 + row.position * _GOLDEN_RATIO) % 1 * len(self.schedule))
        image, size = self.image(row, content)
        a, s, c_z, c_noise = np.array(self.schedule.at(timestep), np.float32).reshape(-1, 1, 1, 1)
        return Batch(
            image,
            self.text(row.caption(captions)),
            np.float32(timestep),
            *(noises[0], noises[1], a, s, c_z, c_noise),
            self._weight(row, size, timestep, (1, height, width) if self.is_masked else (1, 1, 1)),
            row.view(size).conditioning(size) if self.tells_sizes else None,
        )

    def _weight(self, row: Row, size: Size, timestep: int, shape: tuple[int, ...]) -> Array:
        weight = np.full(shape, row.dataset.loss_weights[row.number], np.float32)
        if self.min_snr_gamma:
            weight *= self.schedule.min_snr_weight(timestep, self.min_snr_gamma)
        if masks := row.images.masks:
            weight *= masks.weights(row.images.source, row.sample, row.view(size), self.vae_factor)
        return weight
