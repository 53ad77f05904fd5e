"""Load a job's model, and make trainable what its method trains."""

from typing import Any

from latentloom.adapters.layers import chosen_layers, trained_parts
from latentloom.adapters.start import first_lora, random_weight
from latentloom.model import peft_adapters
from latentloom.model.boft import BoftLinear, Rotations
from latentloom.model.diffusion import LatentDiffusion
from latentloom.model.encoders import load_encoder
from latentloom.model.lora import Lora
from latentloom.model.parts import fill, load_part, replace_layers
from latentloom.model.tokens import add_copies
from latentloom.runs.job import Job


def build_model(job: Job) -> LatentDiffusion:
    base, method = job.base, job.settings.model
    parts = {"unet": load_part(base, "unet")}
    if "vae" not in job.caching.parts:
        parts["vae"] = load_encoder(base, "vae")
    if "text_encoder" not in job.caching.parts:
        parts |= {part: load_encoder(base, part) for part in base.text_parts}
    rotations = _make_trainable(job, {part: parts[part] for part in trained_parts(method, base)})
    model = LatentDiffusion(parts, rotations, base, method.trains_text)

    if checkpoint := job.resume_from or job.first_weights:
        fill(model.trained(), checkpoint.weights, checkpoint.folder)
    elif method.from_scratch:
        for name, parameter in model.trained().items():
            if name.startswith("unet."):
                weight = random_weight(name, tuple(parameter.shape), job.settings.train.seed)
                fill({name: parameter}, {name: weight}, "The random start")
    # Dropout would draw from the framework's generator, which no two layouts share.
    return model.eval()


def _make_trainable(job: Job, parts: dict[str, Any]) -> Rotations | None:
    base, method, seed = job.base, job.settings.model, job.settings.train.seed
    if method.kind == "full":
        for module in parts.values():
            for parameter in module.parameters():
                parameter.requires_grad = True
    elif method.kind == "tokens":
        for module in parts.values():
            add_copies(module, job.initial_tokens())
    elif method.kind == "lora":
        pairs, scale = first_lora(method, base, seed), method.alpha / method.rank
        for part, module in parts.items():
            replace_layers(module, part, pairs, lambda name, x: Lora(x, *pairs[name], scale))
    elif method.kind == "boft":
        rotations = Rotations(chosen_layers(method, base), method)
        slots = rotations.slots
        for part, module in parts.items():
            replace_layers(module, part, slots, lambda name, x: BoftLinear(x, slots[name]))
        return rotations
    else:
        for number, (part, module) in enumerate(parts.items()):
            peft_adapters.inject(module, part, chosen_layers(method, base), method, seed + number)
    return None
