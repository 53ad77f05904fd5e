"""Everything that an update needs, random draws included, as NumPy arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latentloom.cache.encodings import Encodings, Unencoded
from latentloom.data.images import Facts, facts_of
from latentloom.data.noise import NoiseSchedule
from latentloom.data.rows import Row, Rows
from latentloom.data.sources.folder import Folder
from latentloom.data.tokenizer import ClipTokenizer, tiled
from latentloom.errors import BadSample, UserError, listing
from latentloom.randomness import Stream
from latentloom.weights.files import Array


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
    weight: Any

    def split(self, pieces: int) -> list["Batch"]:
        rows = len(self.text) // pieces
        return [Batch(*(x[i * rows : (i + 1) * rows] for x in self)) for i in range(pieces)]


class Loaded(NamedTuple):
    """One rank's rows for one update, as far as a loader's thread can take them."""

    rows: list[Batch]  # each a single row, whose image and text may be `Unencoded`
    faults: list[str]  # one for each sample that was replaced

    @property
    def chunks(self) -> int:
        texts = (row.text for row in self.rows)
        return max(len(text.input if isinstance(text, Unencoded) else text) for text in texts)


@dataclass(frozen=True)
class Batches:
    rows: Rows
    tokenizer: ClipTokenizer
    schedule: NoiseSchedule
    latent_channels: int
    vae_factor: int
    encodings: Encodings

    def at(self, positions: Iterable[int]) -> Batch:
        loaded = self.load(positions)
        return self.stack(loaded, loaded.chunks)

    def load(self, positions: Iterable[int]) -> Loaded:
        loaded = Loaded([], [])
        for position in positions:
            for row in self.rows.at(position):
                self._load_or_replace(row, loaded)
        return loaded

    def stack(self, loaded: Loaded, chunks: int) -> Batch:
        complete = self.encodings.complete
        rows = [
            row._replace(image=complete(row.image), text=tiled(complete(row.text), chunks))
            for row in loaded.rows
        ]
        self.encodings.tick()
        return Batch(*map(np.stack, zip(*rows, strict=True)))

    def latent_key(self, row: Row, facts: Facts) -> str:
        return self.encodings.key("vae", facts.digest, row.view(facts.size))

    def text_key(self, tokens: Array) -> str:
        return self.encodings.key("text_encoder", tokens.tobytes())

    def image(self, row: Row, content: bytes | None = None) -> Array | Unencoded:
        """Without `content`, the file is read only if the survey's facts find no entry."""
        source, survey = row.pictures.source, row.pictures.survey
        is_cached = self.encodings.covers("vae")
        if content is None and survey and is_cached:
            found = self.encodings.get(self.latent_key(row, survey.facts(row.sample)))
            if found is not None:
                return found
        content = source.read(row.sample).image if content is None else content
        facts = facts_of(content)  # Afresh: an entry must never outlive an edit of its file.
        if not is_cached:
            return row.view(facts.size).pixels(content)
        if (found := self.encodings.get(key := self.latent_key(row, facts))) is not None:
            return found
        return Unencoded("vae", key, row.view(facts.size).pixels(content), source.name(row.sample))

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
                faults.append(f"{row.pictures.source.name(row.sample)} {error}")
            else:
                loaded.faults.extend(faults[:1])
                return
        raise UserError(f"No usable sample was found in {len(faults)} tries:{listing(faults)}")

    def _load(self, row: Row) -> Batch:
        source = row.pictures.source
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
        numbers = (*self.schedule.at(timestep), row.dataset.loss_weights[row.number])
        return Batch(
            self.image(row, content),
            self.text(row.caption(captions)),
            np.float32(timestep),
            *noises,
            *np.array(numbers, np.float32).reshape(-1, 1, 1, 1),
        )
