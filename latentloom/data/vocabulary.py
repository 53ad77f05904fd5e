"""What the training captions say, for sample prompts and for an adapter's metadata."""

from collections import Counter
from contextlib import suppress

from latentloom.data import prompts
from latentloom.data.corpus import Corpus, Subset
from latentloom.system.errors import BadSample

MOST_TAGS = 500
_TRIED = 64


def example_captions(corpus: Corpus, count: int) -> list[str]:
    """Up to `count` different captions, as they are trained, from across the first dataset."""
    subset, found = corpus.subsets[0], dict[str, None]()
    source = subset.images.source
    # Samples from across a set of shards would each need a download.
    stride = max(1, len(source) // _TRIED) if source.is_listed else 1
    for index in range(0, len(source), stride)[: _TRIED * bool(count)]:
        with suppress(BadSample):
            found |= dict.fromkeys(_captions(subset, index)[:1])
    return list(found)[:: max(1, len(found) // (count or 1))][:count]


def tag_frequencies(corpus: Corpus) -> dict[str, int]:
    """How many images have each of the commonest tags. Shards are not read for this."""
    counts: Counter[str] = Counter()
    for subset in corpus.subsets:
        images = len(subset.images.source)
        if prompt := subset.dataset.prompts[0]:
            tags = prompts.tags_of(prompts.with_trigger(subset.dataset.trigger, prompt))
            counts.update(dict.fromkeys(tags, images))
        elif subset.images.source.is_listed:
            for index in range(images):
                counts.update(dict.fromkeys(prompts.tags_of(",".join(_captions(subset, index))), 1))
    return dict(counts.most_common(MOST_TAGS))


def _captions(subset: Subset, index: int) -> list[str]:
    choices = prompts.choices(subset.dataset, 0, subset.images.source.captions(index))
    return [prompts.with_trigger(subset.dataset.trigger, caption) for caption in choices]
