"""Which layers a run adapts, worked out from the base model's tensor shapes."""

from fnmatch import fnmatchcase

from latentloom.config.model import ORTHOGONAL, StableDiffusion
from latentloom.families.pretrained import PretrainedModel
from latentloom.system.errors import UserError, listing
from latentloom.weights.files import Shape


def trained_components(method: StableDiffusion, base: PretrainedModel) -> list[str]:
    denoiser, text = (
        [base.denoiser] * (method.kind != "tokens"),
        base.text_encoders * method.trains_text,
    )
    return [*denoiser, *text, *["vae"] * method.train_vae]


def layers_of(base: PretrainedModel, component: str) -> dict[str, Shape]:
    """The weight's shape of each linear layer and convolution, by qualified module name."""
    return {
        f"{component}.{base.stored_name(component, name).removesuffix('.weight')}": shape
        for name, shape in base.weights(component).shapes().items()
        if name.endswith(".weight") and len(shape) in (2, 4) and "embeddings." not in name
    }


def running_layers(method: StableDiffusion, base: PretrainedModel) -> dict[str, Shape]:
    """Those of the trained parts that the loss depends on, in the order of their names."""
    layers = (layers_of(base, component) for component in trained_components(method, base))
    return dict(sorted(x for own in layers for x in own.items() if base.runs_layer(x[0])))


def chosen_layers(method: StableDiffusion, base: PretrainedModel) -> dict[str, Shape]:
    running, names, groups = running_layers(method, base), set(), base.adapter_groups
    for entry in method.adapter_layers or list(groups)[:1]:
        patterns = [f"*.{pattern}" for pattern in groups.get(entry, [entry])]
        found = {name for name in running if any(fnmatchcase(f".{name}", p) for p in patterns)}
        if not found:
            raise UserError(
                f"model.adapter_layers: {entry!r} matches no layer that is trained. Give the end "
                f"of a layer's name, such as attn2.to_k, or one of {', '.join(groups)}."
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
