import math

import pytest

import latentloom as ll
from latentloom.config.presets import SCHEDULES

B, T, W = 2.0, 20, 4
FORMULAS = [
    (ll.WarmupConstantLR(), lambda t: B),
    (ll.WarmupCosineLR(alpha=0.1), lambda t: B * (0.1 + 0.9 * (1 + math.cos(math.pi * t / T)) / 2)),
    (
        ll.WarmupCosineAnnealingLR(eta_min=0.5),
        lambda t: 0.5 + (B - 0.5) * (1 + math.cos(math.pi * t / T)) / 2,
    ),
    (
        ll.WarmupCosineRestartsLR(cycles=2),
        lambda t: B * (1 + math.cos(math.pi * (t % 10) / 10)) / 2,
    ),
    (ll.WarmupStepLR(step_size=3, gamma=0.5), lambda t: B * 0.5 ** (t // 3)),
    (ll.WarmupMultiStepLR(milestones=[0.5, 0.75]), lambda t: B * 0.1 ** ((t >= 10) + (t >= 15))),
    (ll.WarmupExponentialLR(gamma=0.9), lambda t: B * 0.9**t),
    (
        ll.WarmupPolynomialLR(end_learning_rate=0.2, power=2),
        lambda t: (B - 0.2) * (1 - t / T) ** 2 + 0.2,
    ),
]


@pytest.mark.parametrize(("schedule", "f"), FORMULAS, ids=[type(s).__name__ for s, _ in FORMULAS])
def test_schedules_follow_their_formulas(schedule, f):
    first = 0.001 * B
    expected = [first + (f(W) - first) * t / W if t < W else f(t) for t in range(T)]
    assert schedule.rates(B, T, W) == pytest.approx(expected)
    assert schedule.rates(B, T, 0) == pytest.approx([f(t) for t in range(T)])


def test_constant_warm_up():
    schedule = ll.WarmupConstantLR(warmup_factor=0.25, warmup_method="constant")
    assert schedule.rates(B, 4, 2).tolist() == [0.5, 0.5, 2, 2]


def test_the_dreambooth_recipe_has_libai_s_rates():
    rates = ll.instantiate(ll.load_config("dreambooth").train.scheduler).rates(5e-6, 800, 8)
    expected = [5e-9, 2.501889e-6, 4.998779e-6, 2.525e-6, 5.001908e-8]
    assert rates[[0, 4, 8, 400, 799]] == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.engine("torch")
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_named_schedule_gives_diffusers_rates(name):
    import torch
    from diffusers.optimization import get_scheduler

    words, warmup = [f"train.scheduler={name}"], W * (name != "constant")
    words += ["train.scheduler.cycles=3"] * (name == "cosine_with_restarts")
    ours = ll.instantiate(ll.load_config("lora", words).train.scheduler).rates(B, T, warmup)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=B)
    stock = get_scheduler(name, optimizer, None, warmup, num_training_steps=T, num_cycles=3)
    assert ours == pytest.approx([B * stock.lr_lambdas[0](step) for step in range(T)])
