"""Read a single-file model's prediction type from its tensors, its header or a YAML file."""

from pathlib import Path
from typing import Any

import yaml

from latentloom.families.overrides import Prediction
from latentloom.system.errors import UserError
from latentloom.system.nesting import check_yaml
from latentloom.weights.files import WeightFile

# The names of the empty tensors that mark v-prediction and zero terminal SNR for the image UIs.
V_MARK, ZERO_SNR_MARK = "v_pred", "ztsnr"
PREDICTION_KEY = "modelspec.prediction_type"
_PREDICTIONS: dict[str, Prediction] = {
    **dict.fromkeys(("v", "v_prediction", "v_pred", "VScaling"), "v_prediction"),
    **dict.fromkeys(("epsilon", "eps", "EpsScaling"), "epsilon"),
}


def is_edm(file: WeightFile) -> bool:
    """Playground 2.5 has `edm_mean` and `edm_std`, and CosXL `edm_vpred.sigma_max`."""
    return any(name.startswith("edm_") for name in file)


def prediction_of(file: WeightFile) -> Prediction | None:
    """Any v-prediction mark takes priority, because merge tools write epsilon without checking."""
    header, config = file.metadata, file.path.with_suffix(".yaml")
    marks = [(file.path, header.get(key)) for key in (PREDICTION_KEY, "modelspec.predict_key")]
    marks.append((config, _prediction_in_yaml(config) if config.is_file() else None))
    is_768_v = header.get("modelspec.architecture", "").endswith("-768-v")
    if V_MARK in file or is_768_v or header.get("ss_v_parameterization") == "True":
        marks.append((file.path, "v"))
    for source, word in marks:
        if word and word not in _PREDICTIONS:
            raise UserError(
                f"{source} says that the model predicts {word!r}. Only epsilon and v-prediction "
                "models are supported. If that mark is wrong, set prediction_type."
            )
    found = {_PREDICTIONS[word] for _, word in marks if word}
    return "v_prediction" if "v_prediction" in found else next(iter(found), None)


def _prediction_in_yaml(config: Path) -> str | None:
    try:
        check_yaml(text := config.read_bytes())
        content: Any = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(
            f"{config} should describe the model beside it, and is not valid YAML. Repair it, or "
            f"set prediction_type: {error}"
        ) from None
    match content:
        case {"model": {"params": {"denoiser_config": {"params": {"scaling_config": dict(xl)}}}}}:
            return str(xl.get("target")).rpartition(".")[2]
        case {"model": {"params": {"parameterization": word}}}:
            return str(word)
        case {"model": {"params": {"unet_config": _, "cond_stage_config": _}}}:
            return "eps"  # the original code's default
    return None
