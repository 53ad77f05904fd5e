"""Which layers a run adapts, worked out from the base model's tensor shapes."""

import re
from fnmatch import fnmatchcase

from latentloom.config.model import ORTHOGONAL, StableDiffusion
from latentloom.families.pretrained import PretrainedModel
from latentloom.families.stable_diffusion.names import published_name
from latentloom.system.errors import UserError, listing
from latentloom.weights.files import Shape

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "q_proj", "k_proj", "v_proj", "out_proj")
GROUPS = {
    "attention": _ATTENTION,
    "transformer": (*_ATTENTION, "proj_in", "proj_out", "ff.net.*", "fc1", "fc2"),
    "resnet": ("conv1", "conv2", "conv_shortcut", "time_emb_proj", "*samplers.0.conv"),
}


def trained_components(method: StableDiffusion, base: PretrainedModel) -> list[str]:
    unet, text = ["unet"] * (method.kind != "tokens"), base.text_encoders * method.trains_text
    return [*unet, *text, *["vae"] * method.train_vae]


def layers_of(base: PretrainedModel, component: str) -> dict[str, Shape]:
    """The weight's shape of each linear layer and convolution, by qualified module name."""
    return {
        f"{component}.{published_name(component, name).removesuffix('.weight')}": shape
        for name, shape in base.weights(component).shapes().items()
        if name.endswith(".weight") and len(shape) in (2, 4) and "embeddings." not in name
    }


def running_layers(method: StableDiffusion, base: PretrainedModel) -> dict[str, Shape]:
    """Those of the trained parts that the loss depends on, in the order of their names."""
    running = {}
    for component in trained_components(method, base):
        depth = base.text_layers(component) if component in base.text_encoders else 0
        for name, shape in layers_of(base, component).items():
            if not (layer := re.search(r"\.layers\.(\d+)\.", name)) or int(layer[1]) < depth:
                running[name] = shape
    return dict(sorted(running.items()))


def chosen_layers(method: StableDiffusion, base: PretrainedModel) -> dict[str, Shape]:
    running, names = running_layers(method, base), set()
    for entry in method.adapter_layers or ["attention"]:
        patterns = [f"*.{pattern}" for pattern in GROUPS.get(entry, [entry])]
        found = {name for name in running if any(fnmatchcase(f".{name}", p) for p in patterns)}
        if not found:
            raise UserError(
                f"model.adapter_layers: {entry!r} matches no layer that is trained. Give the end "
                f"of a layer's name, such as attn2.to_k, or one of {', '.join(GROUPS)}."
            )
        names |= found
    for component in trained_components(method, base):
        if not any(name.startswith(f"{component}.") for name in names):
            raise UserError(
                f"model.adapter_layers matches nothing in the {component}, which is trained."
            )
    chosen = {name: shape for name, shape in running.items() if name in names}
    if method.kind in ORTHOGONAL:
        _check_blocks(method, chosen)
    return chosen


def _check_blocks(method: StableDiffusion, layers: dict[str, Shape]) -> None:
    if convolutions := [name for name, shape in layers.items() if len(shape) == 4]:
        raise UserError(
            f"{method.kind.upper()} adapts linear layers only. Take these convolutions out of "
            f"model.adapter_layers:{listing(convolutions, most=3)}"
        )
    for name, (_, width) in layers.items():
        size, factors = method.block_size(width), method.factors
        divides = size > 1 and width % size == 0 and width % (method.boft_block_num or 1) == 0
        # Each further factor pairs the halves of blocks that lie twice as far apart.
        if not divides or (factors > 1 and (size % 2 or width % (size << (factors - 1)))):
            raise UserError(
                f"{name} has {width} inputs, which blocks of {size} in {factors} butterfly "
                "factors do not divide. The width must be a multiple of block size x "
                "2^(factors - 1), and with several factors the size must be even. Change "
                "model.boft_block_size, boft_block_num or boft_n_butterfly_factor."
            )
