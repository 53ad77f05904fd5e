"""Each family and training option against a plain diffusers loop on the same draws."""

import numpy as np
import pytest
from harness import DATASET, EAGER, PROMPT, batches_of, job_for, run_steps
from PIL import Image

pytestmark = pytest.mark.engine("torch")
STEPS, RATE, TEXT_RATE, GAMMA, BATCH = 4, 1e-3, 1e-4, 0.7, 3
V = ("model.prediction_type=v_prediction",)
CASES = {
    "sd1": (),
    "sd1-clip-skip": ("model.clip_skip=2",),
    "sd1-min-snr": (f"train.min_snr_gamma={GAMMA}",),
    "sd1-to-zero-snr": (*V, "model.zero_terminal_snr=True"),
    "sd2": (),
    "sd2-min-snr": (f"train.min_snr_gamma={GAMMA}",),
    "sd2-scaled-rate": ("train.scale_lr=True",),
    "sdxl": (),
    "sdxl-frozen-text": ("model.train_text_encoder=False", "optim.params.text_encoder_lr=None"),
}


@pytest.fixture
def job(families, photos):
    def of(*overrides, family="sd1", data=photos, recipe="dreambooth"):
        usual = (EAGER, "train.amp.enabled=False", f"train.train_micro_batch_size={BATCH}")
        usual += (f"train.train_iter={STEPS}", f"optim.lr={RATE}", "optim.eps=1e-5")
        usual += ("train.warmup_ratio=0", "train.scheduler.alpha=1", "optim.weight_decay=0")
        flags = dict(model=families / family, data=data, prompt=PROMPT, size=16)
        return job_for(recipe, *usual, *overrides, **flags)

    return of


def plain_losses(job, case):
    import torch
    from diffusers import DDPMScheduler, DiffusionPipeline
    from diffusers.training_utils import compute_snr

    pipe = DiffusionPipeline.from_pretrained(job.base.folder, dtype=torch.float32)
    is_xl = "sdxl" in case
    vars(pipe.text_encoder)["text_model"] = pipe.text_encoder  # where its clip skip still looks
    zero_snr = dict(prediction_type="v_prediction", rescale_betas_zero_snr=True)
    schedule = DDPMScheduler.from_config(
        pipe.scheduler.config, **zero_snr if "zero" in case else {}
    )
    is_v, gain = schedule.config.prediction_type == "v_prediction", BATCH if "rate" in case else 1
    encoders = [pipe.text_encoder, pipe.text_encoder_2] if is_xl else [pipe.text_encoder]
    text = [] if "frozen" in case else [p for encoder in encoders for p in encoder.parameters()]
    groups = [{"params": pipe.unet.parameters()}, {"params": text, "lr": TEXT_RATE * gain}]
    optimizer = torch.optim.AdamW(groups, RATE * gain, eps=1e-5, weight_decay=0)
    for step in range(STEPS):
        batch = batches_of(job).at(range(step * BATCH, (step + 1) * BATCH)).map(torch.tensor)
        noise, steps = batch.noise, batch.timestep.long()
        with torch.no_grad():
            posterior = pipe.vae.encode(batch.image).latent_dist
        z = (
            posterior.mean + posterior.std * batch.posterior_noise
        ) * pipe.vae.config.scaling_factor
        encoded = pipe.encode_prompt(
            prompt=[PROMPT] * BATCH,
            device="cpu",
            num_images_per_prompt=1,
            do_classifier_free_guidance=False,
            clip_skip=1 if "skip" in case else None,  # diffusers counts the skipped layers.
        )
        extra = (
            {"text_embeds": encoded[2], "time_ids": batch.conditions["time_ids"]} if is_xl else None
        )
        noisy = schedule.add_noise(z, noise, steps)
        predicted = pipe.unet(noisy, steps, encoded[0], added_cond_kwargs=extra).sample
        errors = (predicted - (schedule.get_velocity(z, noise, steps) if is_v else noise)) ** 2
        snr = compute_snr(schedule, steps)
        weights = snr.clamp(max=GAMMA) / (snr + is_v) if "min-snr" in case else 1
        (loss := (errors.mean((1, 2, 3)) * weights).mean()).backward()
        torch.nn.utils.clip_grad_norm_([*pipe.unet.parameters(), *text], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.parametrize("case", CASES)
def test_the_losses_are_a_plain_loop_s(case, job):
    words = ("model.train_text_encoder=True", f"optim.params.text_encoder_lr={TEXT_RATE}")
    words, family = (*words, *CASES[case]), case.partition("-")[0]
    expected = list(plain_losses(job(*words, family=family), case))
    cached = job(*words, "train.cache.enabled=True", family=family)
    np.testing.assert_allclose(run_steps(cached)[1], expected, rtol=2e-5)


def test_sdxl_is_told_the_image_s_size_and_its_crop(job):
    batch = batches_of(job(f"{DATASET}.center_crop=True", family="sdxl")).at([0])
    # 40 x 32 is scaled to 20 x 16. The order is diffusers': height, width, top, left, the target.
    assert batch.conditions["time_ids"].tolist() == [[32, 40, 0, 2, 16, 16]]


def test_a_noise_offset_shifts_each_channel_as_a_whole(job):
    plain, offset = (batches_of(job(f"train.noise_offset={x}")).at(range(99)) for x in (0, 0.1))
    shift = offset.noise - plain.noise
    assert np.ptp(shift, axis=(2, 3)).max() < 1e-6
    assert shift.std() == pytest.approx(0.1, rel=0.1) and (offset.timestep == plain.timestep).all()


@pytest.mark.parametrize("kind", ["alpha", "folder"])
def test_a_mask_follows_its_image_and_hides_the_rest_from_the_loss(kind, job, tmp_path):
    mask = Image.new("L", (48, 32))
    mask.paste(255, (0, 0, 20, 32))
    photo = Image.merge("RGBA", [mask, mask, mask, mask]) if kind == "alpha" else mask
    for name, image in (("data", photo), ("masks", mask)):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "a.png")
    where = "alpha" if kind == "alpha" else tmp_path / "masks"
    words = (f"{DATASET}.masks={where}", f"{DATASET}.flip=True", f"{DATASET}.background=black")
    masked = job(*words, data=tmp_path / "data")
    batch = batches_of(masked).at(range(12))
    brightness = (batch.image[:, :1].reshape(12, 1, 8, 2, 8, 2).mean((3, 5)) + 1) / 2
    np.testing.assert_allclose(batch.weight, brightness, atol=0.1)
    assert len({row.tobytes() for row in batch.weight}) > 3

    engine = run_steps(masked)[0]
    other_target = batch._replace(c_z=batch.c_z + 9 * (batch.weight == 0))
    assert engine.loss(other_target) == pytest.approx(engine.loss(batch)) != 0


def test_pretraining_starts_from_its_seed_and_not_from_the_base(job):
    def start(*overrides):
        return run_steps(job("optim.lr=0", *overrides))[0].weights()["unet.conv_in.weight"]

    first, again, other = (start("model.from_scratch=True", f"train.seed={n}") for n in (1, 1, 2))
    assert (first == again).all() and (first != other).all() and (first != start()).all()
    assert first.std() == pytest.approx(start().std(), rel=0.1)  # which PyTorch's own rule drew
