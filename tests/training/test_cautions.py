"""Settings that would silently do something else than the user meant."""

import shutil

import pytest
from harness import DATASET, job_for, write_noise_images

from latentloom import DreamBoothDataset, StableDiffusion, UserError
from latentloom.runs import identity

POLYNOMIAL = "train.scheduler={_target_: latentloom.WarmupPolynomialLR}"
ZERO_SNR = "model.zero_terminal_snr=True", "model.prediction_type=v_prediction"


@pytest.fixture
def job(photos):
    return lambda *words: job_for(
        "dreambooth",
        "train.amp.enabled=False",
        *words,
        model="@demo",
        data=photos,
        prompt="x",
        size=32,
    )


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([POLYNOMIAL], "climbs from 5e-06 to 9.99e-05 instead of decaying"),
        (["optim.lr=0"], "optim.lr is 0"),
        (
            ["train.train_epoch=10"],
            "train_iter=800 overrides train.train_epoch=10, which would be 30",
        ),
        ([*ZERO_SNR, "train.min_snr_gamma=5"], "no weight to the last timestep"),
    ],
)
def test_a_warning(overrides, words, job):
    (warning,) = job(*overrides).plan.warnings
    assert words in warning


def test_no_warning_where_they_are_meant(job):
    assert not job(POLYNOMIAL, "optim.lr=1e-3", "train.train_epoch=1000", *ZERO_SNR).plan.warnings


class WithForward(StableDiffusion):
    def forward(self, batch): ...


class WithItems(DreamBoothDataset):
    def __getitem__(self, index): ...


class WithOverride(DreamBoothDataset):
    @property
    def prompts(self):
        return (self.shouted(),)

    def shouted(self):
        return self.instance_prompt.upper()


def test_a_subclass_s_methods_are_called_or_refused(job):
    for key, name, method in (
        ("model", "WithForward", "forward"),
        (DATASET, "WithItems", "__getitem__"),
    ):
        with pytest.raises(UserError, match=f"{name} defines {method}, which would never"):
            job(f"{key}._target_={__name__}.{name}")
    assert job(f"{DATASET}._target_={__name__}.WithOverride").corpus.subsets[0].dataset.prompts == (
        "X",
    )


@pytest.mark.parametrize(
    "override",
    [
        "train.noise_offset=0.1",
        "train.warmup_iter=3",
        "model.clip_skip=1",
        f"{DATASET}.flip=True",
        "dataloader.train.buckets=1",
    ],
)
def test_a_key_that_is_newer_than_a_checkpoint_is_compared_with_its_default(override, job):
    key = override.partition("=")[0]
    older = {name: value for name, value in job().identity.items() if name != key}
    assert not identity.differences(older, job().identity)
    assert key in identity.differences(older, job(override).identity)


def test_masks_may_move_and_not_change(job, tmp_path):
    first = write_noise_images(tmp_path / "first", 3)
    moved, other = (
        shutil.copytree(first, tmp_path / "moved"),
        write_noise_images(tmp_path / "other", 3, seed=1),
    )
    then, now, changed = (job(f"{DATASET}.masks={x}").identity for x in (first, moved, other))
    assert not identity.differences(then, now) and list(identity.differences(then, changed)) == [
        "data"
    ]
