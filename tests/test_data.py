import json
import shutil
from collections import Counter

import numpy as np
import pytest
from harness import PROMPT, job_for, write_noise_pictures
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from latentloom import DreamBoothDataset, TXTDataset, UserError
from latentloom.data.images import CENTRE, crop, decode
from latentloom.data.noise import NoiseSchedule
from latentloom.data.order import positions, sample_at
from latentloom.data.tokenizer import ClipTokenizer
from latentloom.shipped import DEMO_MODEL


@given(st.integers(1, 20), st.integers(1, 5), st.integers(1, 4), st.integers(0, 2**40))
def test_each_epoch_shows_each_sample_once_on_any_ranks(samples, ranks, micro, seed):
    batch = ranks * micro
    shares = [positions(u, batch, rank, ranks) for u in range(samples) for rank in range(ranks)]
    assert {len(share) for share in shares} == {micro}
    seen = Counter(sample_at(position, samples, seed) for share in shares for position in share)
    assert seen == Counter((epoch, index) for epoch in range(batch) for index in range(samples))


def test_a_sample_depends_only_on_the_seed_and_its_position(photos):
    flags = dict(model="@demo", data=photos, prompt=PROMPT, size=16)
    batches = job_for("dreambooth", **flags).batches()
    together = batches.at([3, 4, 5])
    (*_, prefetched) = batches.prefetched([[9], [0], [1], [2], [7], [4]])
    for whole, alone in zip(together, prefetched, strict=True):
        np.testing.assert_array_equal(whole[1:2], alone)
    other = job_for("dreambooth", "train.seed=1", **flags).batches().at([4])
    assert not np.array_equal(other.noise, prefetched.noise)


def test_the_draws_never_change(photos):
    """Stored runs resume on them, under NumPy 1.23 and the newest alike."""
    batch = (
        job_for("dreambooth", model="@demo", data=photos, prompt="x", size=8).batches().at([0, 99])
    )
    assert [sample_at(position, 5, 1234)[1] for position in range(10)] == [
        1,
        3,
        0,
        4,
        2,
        3,
        2,
        1,
        0,
        4,
    ]
    assert batch.timestep.tolist() == [361, 102]
    assert batch.posterior_noise[:, -1, -1, -1] == pytest.approx([2.267289, -1.252529], abs=1e-6)


def test_pairs_use_both_folders_evenly(tmp_path, photos):
    classes = write_noise_pictures(tmp_path, 4)
    dataset = DreamBoothDataset(
        str(photos), "sks", class_data_root=str(classes), class_prompt="any", prior_loss_weight=0.5
    )
    pairs = [dataset.rows(visit) for visit in range(3 * len(dataset))]
    assert set(Counter(instance.image for instance, _ in pairs).values()) == {4}
    assert set(Counter(prior.image for _, prior in pairs).values()) == {3}
    assert {(row.caption, row.weight) for pair in pairs for row in pair} == {("sks", 2), ("any", 1)}


def test_several_datasets_are_shuffled_together(tmp_path, photos):
    folders = {"one": photos, "two": write_noise_pictures(tmp_path, 2)}
    nodes = [
        dict(_target_="latentloom.DreamBoothDataset", instance_data_root=str(v), instance_prompt=k)
        for k, v in folders.items()
    ]
    nodes = [dict(node, size=8) for node in nodes]
    batches = job_for("dreambooth", f"dataloader.train.dataset={nodes}", model="@demo").batches()
    seen = Counter(map(tuple, batches.at(range(10)).tokens))
    assert seen == {tuple(batches.tokenizer("one")): 6, tuple(batches.tokenizer("two")): 4}


def test_listing_is_sorted_nested_and_blind_to_case_and_litter(tmp_path):
    files = {"b.JPG": "b.TXT", "a.b.png": "a.b.txt", "in/c.webp": "in/c.txt"}
    for (image, text), encoding in zip(
        files.items(), ("utf-8", "utf-8-sig", "utf-16"), strict=True
    ):
        (tmp_path / image).parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / image)
        (tmp_path / text).write_bytes(f"café {image}\r\n".encode(encoding))
    for litter in (".DS_Store", "._b.JPG", "__MACOSX/x.jpg", ".ipynb_checkpoints/x.png", "x.npz"):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_text("litter")
    captions = [row.caption for row in TXTDataset(foloder_name=str(tmp_path)).all_rows]
    assert captions == ["café a.b.png", "café b.JPG", "café in/c.webp"]


def test_every_caption_problem_is_named(tmp_path):
    write_noise_pictures(tmp_path, 3)
    (tmp_path / "0.txt").write_text("fine")
    (tmp_path / "1.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(UserError, match=r"1\.txt is not readable.*\n.*2\.png has no 2\.txt"):
        len(TXTDataset(str(tmp_path)))


def test_pictures_are_upright_opaque_and_8_bit(tmp_path):
    upright = np.zeros((8, 4, 3), np.uint8)
    upright[:4] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(upright).rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    Image.new("RGBA", (4, 4), (90, 0, 90, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((4, 4), 32768, np.uint16)).save(tmp_path / "deep.png")
    np.testing.assert_array_equal(decode(tmp_path / "turned.png"), upright)
    assert decode(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert decode(tmp_path / "deep.png").getpixel((0, 0)) == (128, 128, 128)


@given(st.integers(1, 90), st.integers(1, 90), st.floats(0, 1), st.floats(0, 1))
def test_a_crop_never_leaves_the_picture(width, height, x, y):
    pixels = crop(Image.new("RGB", (width, height), "white"), 16, (x, y))
    np.testing.assert_array_equal(pixels, np.ones((3, 16, 16), np.float32))


def test_a_crop_moves_along_the_long_side():
    thirds = Image.fromarray(np.repeat([[0, 128, 255]], 8, 1).repeat(8, 0).astype(np.uint8))
    means = [crop(thirds.convert("RGB"), 8, at).mean() for at in ((0, 0), CENTRE, (1, 1))]
    assert means == pytest.approx([-1, 0, 1], abs=0.01)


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
    assert ours(text).tolist() == theirs(text, padding="max_length", truncation=True).input_ids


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

    ours = NoiseSchedule(config)
    signal = [ours.at(t).a ** 2 for t in range(len(ours))]
    np.testing.assert_allclose(signal, DDPMScheduler(**config).alphas_cumprod, atol=2e-6)
