"""Each adapter's maths against PEFT's, and its files as other tools spell them."""

import json

import numpy as np
import pytest
import safetensors.numpy
from harness import distance
from hypothesis import given
from hypothesis import strategies as st

from latentloom import StableDiffusion, UserError
from latentloom.adapters.changes import BoftChange
from latentloom.adapters.dropout import BlockDropout
from latentloom.adapters.reading import read_adapter
from latentloom.families.registry import find_model

pytestmark = pytest.mark.engine("torch")
LAYER = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_out.0"
PROCESSOR = LAYER.replace("to_out.0", "processor.to_out_lora")
KOHYA = "lora_unet_" + LAYER.replace(".", "_")


def random_boft(widths, seed=0, **keys):
    """Our layers, and for each: its base, blocks and scales."""
    import torch

    from latentloom.model.boft import BoftLinear, Rotations

    torch.manual_seed(seed)
    bases = {str(n): torch.nn.Linear(width, 10) for n, width in enumerate(widths)}
    method = StableDiffusion("", adapter="boft", **keys)
    rotations = Rotations({name: base.weight.shape for name, base in bases.items()}, method)
    for parameter in rotations.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    blocks, scales = (list(rotations.parameters())[start::2] for start in (0, 1))
    layers = [BoftLinear(base, rotations.slots[name]) for name, base in bases.items()]
    return rotations, list(zip(layers, blocks, scales, strict=True))


def assert_same_with_gradients(ours, our_leaves, theirs, their_leaves):
    import torch

    slope = torch.randn_like(ours)
    found = ours, *torch.autograd.grad(ours, our_leaves, slope, retain_graph=True)
    expected = theirs, *torch.autograd.grad(theirs, their_leaves, slope.to(theirs))
    for a, b in zip(found, expected, strict=True):
        assert distance({"": a.detach().numpy()}, {"": b.detach().numpy()}) < 1e-5


@pytest.mark.filterwarnings("ignore:.*(CUDA extension|butterfly)")
@pytest.mark.parametrize("keys", [{"boft_block_size": 8}, {"boft_block_num": 4}])
def test_boft_with_one_factor_is_peft_s(keys):
    import peft
    import torch

    rotations, layers = random_boft([32, 48], boft_n_butterfly_factor=1, **keys)
    rotations()
    for layer, blocks, scales in layers:
        config = peft.BOFTConfig(**{"boft_block_size": 0} | keys, target_modules=["0"])
        (theirs,) = peft.inject_adapter_in_model(config, torch.nn.Sequential(layer.base))
        own = theirs.boft_R["default"], theirs.boft_s["default"]
        own[0].data, own[1].data = blocks.data, scales.data
        x = torch.randn(3, 5, layer.base.in_features, requires_grad=True)
        assert_same_with_gradients(layer(x), (x, blocks, scales), theirs(x), (x, *own))


def dense_rotation(blocks):
    """In float64, from PEFT's permutation matrices."""
    import torch
    from peft.tuners.boft.layer import BOFTLayer

    factors, count, size, _ = blocks.shape
    skew, identity = (blocks - blocks.mT).double() / 2, torch.eye(size)
    rotation = torch.eye(count * size).double()
    for level, cayley in enumerate((identity - skew) @ torch.linalg.inv(identity + skew)):
        geometry = count * size, count >> level, size // 2, factors - 1
        order = BOFTLayer.perm2mat(None, BOFTLayer.block_butterfly_perm(None, *geometry)).double()
        rotation = order @ torch.block_diag(*cayley) @ order.T @ rotation
    return rotation


@given(st.integers(1, 4), st.sampled_from([2, 4, 8]), st.lists(st.integers(1, 3), min_size=1))
def test_boft_is_the_dense_butterfly_and_merges_to_it(factors, size, groups):
    import torch

    widths = [n * size << (factors - 1) for n in groups[:3]]
    rotations, layers = random_boft(widths, boft_block_size=size, boft_n_butterfly_factor=factors)
    rotations()
    for layer, blocks, scales in layers:
        weight, bias = layer.base.weight.detach(), layer.base.bias.detach()
        dense = (dense_rotation(blocks) @ weight.double().T).T * scales
        leaves = (x := torch.randn(16, weight.shape[1], requires_grad=True)), blocks, scales
        assert_same_with_gradients(layer(x), leaves, x.double() @ dense.T + bias, leaves)
        change = BoftChange({"boft_R": blocks.data.numpy(), "boft_s": scales.data.numpy()})
        np.testing.assert_allclose(change.applied(weight.numpy()), dense.detach(), atol=1e-6)


def test_boft_s_dropout_makes_a_share_of_one_factor_s_blocks_the_identity():
    import torch

    dropout = BlockDropout((8, 4), factors=2, share=0.25, seed=0)
    assert (dropout.kept(3) == dropout.kept(3)).all()
    assert len({dropout.kept(step).tobytes() for step in range(20)}) > 15
    rotations, layers = random_boft([64, 32])
    rotations(kept := torch.tensor(dropout.kept(0)))
    for (layer, blocks, scales), own in zip(layers, kept.split([8, 4], dim=1), strict=True):
        assert sorted((1 - own).mean(1).tolist()) == [0, 0.25]
        x = torch.randn(4, layer.base.in_features)
        turned = x @ dense_rotation(blocks * own[..., None, None]).float()
        expected = turned @ layer.base.weight.T * scales.T + layer.base.bias
        torch.testing.assert_close(layer(x), expected)


def read(tmp_path, weights, header=None):
    metadata = {"lora_adapter_metadata": json.dumps(header or {})}
    safetensors.numpy.save_file(weights, tmp_path / "a.safetensors", metadata)
    return read_adapter(tmp_path / "a.safetensors", find_model("@demo"), scale=0.5)


@pytest.mark.parametrize(
    ("down", "up", "extra", "header", "strength"),
    [
        (f"unet.{LAYER}.lora_A", f"unet.{LAYER}.lora_B", {}, {}, 1),
        (f"unet.{LAYER}.lora.down", f"unet.{LAYER}.lora.up", {}, {}, 1),
        (f"{PROCESSOR}.down", f"{PROCESSOR}.up", {}, {}, 1),
        (f"unet.{LAYER}.lora_A", f"unet.{LAYER}.lora_B", {}, {"unet.lora_alpha": 8}, 4),
        (f"{KOHYA}.lora_down", f"{KOHYA}.lora_up", {f"{KOHYA}.alpha": np.array(6.0)}, {}, 3),
    ],
)
def test_lora_spellings(down, up, extra, header, strength, tmp_path):
    a, b = np.random.default_rng(0).standard_normal((2, 2, 3), np.float32)
    lora = read(tmp_path, {f"{down}.weight": a, f"{up}.weight": b.T.copy(), **extra}, header)
    merged = lora.merged(f"unet.{LAYER}", np.eye(3))
    np.testing.assert_allclose(merged, np.eye(3) + 0.5 * strength * b.T @ a, rtol=1e-5)


@pytest.mark.parametrize(
    ("keys", "header", "words"),
    [
        (["lora_unet_x.lora_down.weight", "lora_unet_x.lora_up.weight"], {}, "lora_unet_x"),
        ([f"{KOHYA}.lora_mid.weight"], {}, "lora_mid"),
        (["lora_unet_conv_in.lora_up.weight"], {}, "incomplete"),
        ([], {"unet.use_rslora": True}, "use_rslora"),
    ],
)
def test_nothing_in_an_adapter_is_passed_over(keys, header, words, tmp_path):
    keys = [f"{KOHYA}.lora_down.weight", f"{KOHYA}.lora_up.weight", *keys]
    with pytest.raises(UserError, match=words):
        read(tmp_path, dict.fromkeys(keys, np.ones((2, 2), np.float32)), header)
