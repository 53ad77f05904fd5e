"""Load a job's model, and make trainable what its method trains."""

from typing import Any

from latentloom.adapters.layers import chosen_layers, trained_components
from latentloom.adapters.start import first_lora, random_weight
from latentloom.model import peft_adapters
from latentloom.model.boft import BoftLinear, Rotations
from latentloom.model.components import fill, load_component, replace_layers
from latentloom.model.diffusion import LatentDiffusion
from latentloom.model.encoders import load_encoder
from latentloom.model.lora import Lora
from latentloom.model.tokens import add_copies
from latentloom.runs.job import Job


def build_model(job: Job) -> LatentDiffusion:
    base, method = job.base, job.settings.model
    components = {base.denoiser: load_component(base, base.denoiser)}
    if "vae" not in job.caching.components:
        components["vae"] = load_encoder(base, "vae")
    if "text_encoder" not in job.caching.components:
        components |= {component: load_encoder(base, component) for component in base.text_encoders}
    rotations = _make_trainable(
        job, {component: components[component] for component in trained_components(method, base)}
    )
    model = LatentDiffusion(components, rotations, base, method.trains_text)

    if checkpoint := job.resume_from or job.first_weights:
        fill(model.trained(), checkpoint.weights, checkpoint.folder)
    elif method.from_scratch:
        for name, parameter in model.trained().items():
            if name.startswith(f"{base.denoiser}."):
                weight = random_weight(name, tuple(parameter.shape), job.settings.train.seed)
                fill({name: parameter}, {name: weight}, "The random start")
    # Dropout would draw from the framework's generator, which no two layouts share.
    return model.eval()


def _make_trainable(job: Job, components: dict[str, Any]) -> Rotations | None:
    base, method, seed = job.base, job.settings.model, job.settings.train.seed
    if method.kind == "full":
        for module in components.values():
            for parameter in module.parameters():
                parameter.requires_grad = True
    elif method.kind == "tokens":
        for module in components.values():
            add_copies(module, job.initial_tokens())
    elif method.kind == "lora":
        pairs, scale = first_lora(method, base, seed), method.alpha / method.rank
        replace_layers(base, components, pairs, lambda name, x: Lora(x, *pairs[name], scale))
    elif method.kind == "boft":
        rotations = Rotations(chosen_layers(method, base), method)
        slots = rotations.slots
        replace_layers(base, components, slots, lambda name, x: BoftLinear(x, slots[name]))
        return rotations
    else:
        for number, (component, module) in enumerate(components.items()):
            peft_adapters.inject(
                base, component, module, chosen_layers(method, base), method, seed + number
            )
    return None
