"""What the seed decides about each row of a batch, before any file is read."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from latentloom.config.datasets import Dataset, crop_places
from latentloom.data import prompts
from latentloom.data.corpus import Corpus, ImageSet
from latentloom.data.images import Size
from latentloom.data.order import Shuffle
from latentloom.data.views import View
from latentloom.system.errors import BadSample
from latentloom.system.randomness import Stream, generator

REPLACEMENTS = 50


class Row(NamedTuple):
    dataset: Dataset
    images: ImageSet
    sample: int  # the sample's index in the source
    shape: Size
    seed: int
    position: int
    number: int  # 0 for the sample's own image, 1 for its class image

    def rng(self, stream: Stream) -> np.random.Generator:
        return generator(self.seed, stream, self.position, self.number)

    def view(self, size: Size) -> View:
        dataset = self.dataset
        place, coin = self.rng(Stream.VIEW).random(2).tolist()
        if places := crop_places(dataset):
            place = _middle(int(place * places), places)
        return View.of(size, self.shape, place, dataset.flip and coin < 0.5, dataset.background)

    def possible_views(self, size: Size) -> set[View]:
        """Every result that `view` can give for this sample. Needs a finite number of crops."""
        dataset, places = self.dataset, crop_places(self.dataset) or 1
        return {
            View.of(size, self.shape, _middle(stretch, places), flip, dataset.background)
            for stretch in range(places)
            for flip in {False, dataset.flip}
        }

    def possible_captions(self, captions: tuple[str, ...]) -> tuple[str, ...]:
        """Every result that `caption` can give for this sample, unless tags are shuffled."""
        choices = prompts.choices(self.dataset, self.number, captions)
        texts = tuple(prompts.with_trigger(self._trigger, caption) for caption in choices)
        return texts + ("",) * bool(self.dataset.caption_dropout)

    def caption(self, captions: tuple[str, ...]) -> str:
        """Choose this row's caption from the image's own `captions`, or from a prompt if set."""
        dataset, captions = self.dataset, prompts.choices(self.dataset, self.number, captions)
        if not captions:
            raise BadSample("has no caption")
        if len(captions) == 1 and not (dataset.caption_dropout or dataset.shuffle_tags):
            return prompts.with_trigger(self._trigger, captions[0])
        rng = self.rng(Stream.CAPTION)
        if rng.random() < dataset.caption_dropout:
            return ""
        caption = captions[int(rng.random() * len(captions))]
        if dataset.shuffle_tags:
            caption = prompts.shuffled(caption, dataset.keep_tokens, self._trigger, rng)
        return prompts.with_trigger(self._trigger, caption)

    def candidates(self) -> Iterator["Row"]:
        """This row, then its replacements in case the sample is bad.

        The first replacements come from the same shard, which is cheap to read. Later ones come
        from anywhere, in case the whole shard is bad.
        """
        yield self
        source, rng = self.images.source, self.rng(Stream.REPLACEMENT)
        near, everywhere = source.neighbors(self.sample), range(len(source))
        for attempt in range(REPLACEMENTS):
            choices = near if attempt < 10 else everywhere
            yield self._replace(sample=choices[rng.integers(len(choices))])

    @property
    def _trigger(self) -> str | None:
        return self.dataset.trigger if self.number == 0 else None


def _middle(stretch: int, stretches: int) -> float:
    """The midpoint of one of several equal stretches of [0, 1]. One stretch gives a center crop."""
    return (stretch + 0.5) / stretches


class Rows:
    def __init__(self, corpus: Corpus, global_batch: int, seed: int) -> None:
        self._corpus, self._seed, self.global_batch = corpus, seed, global_batch
        self._order = corpus.order(global_batch, seed)
        window = corpus.loader.shuffle_shards
        self._classes = [
            Shuffle(subset.classes.source.shards(), window, seed, number, 1)
            if subset.classes
            else None
            for number, subset in enumerate(corpus.subsets)
        ]

    def at(self, position: int) -> list[Row]:
        """The rows of the sample at `position`. A class image takes its instance image's shape."""
        bucket, number, index = self._order.at(position)
        subset, shape = self._corpus.subsets[number], self._corpus.shapes[bucket]
        rows = [Row(subset.dataset, subset.images, index, shape, self._seed, position, 0)]
        if subset.classes and (classes := self._classes[number]):
            rows.append(
                rows[0]._replace(images=subset.classes, sample=classes.at(position), number=1)
            )
        return rows
