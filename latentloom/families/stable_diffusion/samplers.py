"""The samplers that users know from ComfyUI, as configs of diffusers' schedulers."""

from typing import Any

_DPM = {"_class_name": "DPMSolverMultistepScheduler", "algorithm_type": "dpmsolver++"}
SAMPLERS: dict[str, dict[str, Any]] = {
    "ddim": {"_class_name": "DDIMScheduler", "clip_sample": False},
    "pndm": {"_class_name": "PNDMScheduler", "skip_prk_steps": True},
    "euler": {"_class_name": "EulerDiscreteScheduler"},
    "euler_ancestral": {"_class_name": "EulerAncestralDiscreteScheduler"},
    "heun": {"_class_name": "HeunDiscreteScheduler"},
    "dpmpp_2m": _DPM,
    "dpmpp_2m_karras": _DPM | {"use_karras_sigmas": True},
    "dpmpp_2m_sde": _DPM | {"algorithm_type": "sde-dpmsolver++"},
    "uni_pc": {"_class_name": "UniPCMultistepScheduler"},
}
# These describe the model's noise. The other keys of its config tune its own sampler.
_OF_THE_MODEL = (
    *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas"),
    *("prediction_type", "rescale_betas_zero_snr"),
    *("timestep_spacing", "steps_offset", "set_alpha_to_one"),
)


def config_for(sampler: str, own: dict[str, Any]) -> dict[str, Any]:
    return {key: own[key] for key in _OF_THE_MODEL if key in own} | SAMPLERS[sampler]
