import json
import shutil
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from harness import DATASET, PROMPT, batches_of, encoded, job_for, put, write_noise_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from latentloom.data.images import Size
from latentloom.data.prefetch import ahead
from latentloom.data.views import View
from latentloom.families.clip_tokenizer import ClipTokenizer, count_words
from latentloom.families.ddpm import DDPM
from latentloom.system.shipped import DEMO_MODEL


def rows_of(recipe, data, *overrides, **flags):
    return batches_of(job_for(recipe, *overrides, model="@demo", data=data, size=8, **flags))


def test_a_sample_depends_only_on_the_seed_and_its_position(photos):
    batches = rows_of("dreambooth", photos, prompt=PROMPT)
    together = batches.at([3, 4, 5])
    (*_, prefetched) = ahead(batches.at, [[9], [0], [1], [2], [7], [4]], workers=4)
    for whole, alone in zip(together.split(3)[1].arrays(), prefetched.arrays(), strict=True):
        np.testing.assert_array_equal(whole, alone)
    other = rows_of("dreambooth", photos, "train.seed=1", prompt=PROMPT).at([4])
    assert not np.array_equal(other.noise, prefetched.noise)


def test_the_draws_never_change(photos):
    """Stored runs resume on them, under NumPy 1.23 and the newest alike."""
    batches = rows_of("dreambooth", photos, prompt="x")
    batch, rows = batches.at([0, 99]), [batches.rows.at(position)[0] for position in range(9)]
    assert "".join(str(row.sample) for row in rows) == "021201120"
    assert "".join(str(row.view(Size(56, 8)).left // 16) for row in rows) == "122010210"
    assert batch.timestep.tolist() == [190, 865]
    assert batch.posterior_noise[:, -1, -1, -1] == pytest.approx([-0.138618, 1.236889], abs=1e-6)


def test_pairs_use_both_folders_evenly(tmp_path, photos):
    flags = dict(prompt="sks", class_data=write_noise_images(tmp_path, 4), class_prompt="any")
    batches = rows_of("dreambooth", photos, f"{DATASET}.prior_loss_weight=0.5", **flags)
    pairs = [batches.rows.at(position) for position in range(12)]
    assert set(Counter(instance.sample for instance, _ in pairs).values()) == {4}
    assert set(Counter(prior.sample for _, prior in pairs).values()) == {3}
    assert [row.caption(()) for row in pairs[0]] == ["sks", "any"]
    assert batches.at([0]).weight.ravel().tolist() == [2, 1]


@pytest.mark.parametrize(("weights", "counts"), [((None, None), (24, 16)), ((1, 3), (10, 30))])
def test_datasets_are_mixed_by_size_or_by_weight(weights, counts, tmp_path, photos):
    paths = {"one": str(photos), "two": "@synthetic:2"}
    nodes = [
        dict(instance_data_root=path, instance_prompt=name, weight=weight, size=8)
        | dict(_target_="latentloom.DreamBoothDataset")
        for (name, path), weight in zip(paths.items(), weights, strict=True)
    ]
    batches = batches_of(job_for("dreambooth", f"dataloader.train.dataset={nodes}", model="@demo"))
    seen = Counter(tokens.tobytes() for tokens in batches.at(range(40)).conditions["text"])
    assert tuple(seen[batches.tokenizer(name).tobytes()] for name in paths) == counts


@pytest.fixture
def tagged(tmp_path):
    """300 draws from one image, dark on its left, with the given dataset keys."""
    ramp = Image.fromarray(np.tile(np.arange(0, 240, 10, dtype=np.uint8), (8, 1)))
    put(tmp_path, {"a.png": encoded(ramp), "a.txt": "sks, dog,a,b , c"})

    def draws(**keys):
        batches = rows_of(
            "text_to_image", tmp_path, *(f"{DATASET}.{k}={v}" for k, v in keys.items())
        )
        rows = [batches.rows.at(position)[0] for position in range(300)]
        return [r.caption(("sks, dog,a,b , c",)) for r in rows], batches.at(range(300)).image

    return draws


def test_nothing_is_augmented_unless_asked_for(tagged):
    captions, pixels = tagged(center_crop=True)
    assert set(captions) == {"sks, dog,a,b , c"} and len(np.unique(pixels, axis=0)) == 1
    assert pixels[0, 0, 0] == pytest.approx(np.arange(80, 160, 10) / 127.5 - 1, abs=1e-6)


def test_crops_flips_dropout_and_tags(tagged):
    captions, pixels = tagged(flip=True, caption_dropout=0.25, shuffle_tags=True, keep_tokens=2)
    assert len(np.unique(pixels, axis=0)) == 3 * 2
    assert np.mean(pixels[:, 0, 0, 0] > pixels[:, 0, 0, -1]) == pytest.approx(0.5, abs=0.1)
    assert captions.count("") == pytest.approx(75, abs=25)
    assert set(captions) - {""} == {f"sks, dog, {', '.join(p)}" for p in permutations("abc")}
    assert len(np.unique(tagged(crop_positions=None)[1], axis=0)) > 12


@given(st.integers(1, 90), st.integers(1, 90), st.floats(0, 1), st.integers(1, 5))
def test_a_crop_never_leaves_the_image(width, height, place, eighths):
    view = View.of(Size(width, height), Size(16, 8 * eighths), place)
    pixels = view.pixels(encoded(Image.new("RGB", (width, height), "white")))
    np.testing.assert_array_equal(pixels, np.ones((3, 8 * eighths, 16), np.float32))


@pytest.fixture(scope="module", params=["<|endoftext|>", "!"], ids=["sd1", "sd2"])
def tokenizers(request, tmp_path_factory):
    from transformers import CLIPTokenizer

    folder = shutil.copytree(DEMO_MODEL / "tokenizer", tmp_path_factory.mktemp("t") / "tokenizer")
    specials = json.loads((folder / "special_tokens_map.json").read_text())
    (folder / "special_tokens_map.json").write_text(
        json.dumps(specials | {"pad_token": request.param})
    )
    return ClipTokenizer(folder, 24), CLIPTokenizer.from_pretrained(folder)


@given(
    st.lists(st.sampled_from([*"aZ ,!'-09é犬\n🙂", "red ", "circle", "'s", "photo"]), max_size=30)
)
def test_tokens_are_those_of_transformers(tokenizers, pieces):
    ours, theirs = tokenizers
    text = "".join(pieces)
    first = theirs(text, padding="max_length", truncation=True).input_ids
    assert ours(text)[0].tolist() == first and count_words(text) <= len(ours.ids(text))


@given(st.integers(0, 200))
def test_a_long_caption_is_whole_in_chunks(tokenizers, words):
    ours, theirs = tokenizers
    text = [("red", "circle", "photo")[number % 3] for number in range(words)]
    chunks = ours(" ".join(text))
    assert len(chunks) == min(count for count in (1, 2, 4, 8, 16) if 22 * count >= words)
    pieces = [" ".join(text[22 * number :][:22]) for number in range(len(chunks))]
    assert chunks.tolist() == theirs(pieces, padding="max_length").input_ids


@pytest.mark.engine("torch")
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012},
        {"beta_schedule": "squaredcos_cap_v2", "num_train_timesteps": 50},
        {"beta_schedule": "scaled_linear", "rescale_betas_zero_snr": True},
        {"trained_betas": [0.1, 0.2, 0.3], "num_train_timesteps": 3},
    ],
)
def test_noise_levels_are_those_of_diffusers(config):
    from diffusers import DDPMScheduler

    ours = DDPM(json.loads(DDPMScheduler(**config).to_json_string()))
    signal = [ours.at(t).alpha ** 2 for t in range(len(ours))]
    np.testing.assert_allclose(signal, DDPMScheduler(**config).alphas_cumprod, atol=2e-6)
