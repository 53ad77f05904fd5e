"""Convert a script's arguments to a draft: first the table's keys, then flags that interact."""

import importlib.util

from latentloom.cli.from_flags.draft import Call, Draft, Reference
from latentloom.cli.from_flags.parsing import Arguments
from latentloom.cli.from_flags.table import SHARED, Lacking
from latentloom.config.model import ORTHOGONAL
from latentloom.families import hub
from latentloom.system.errors import UserError

# The scripts apply the same weight decay to every parameter, and keep every checkpoint.
_EVERYWHERE = {
    "optim.params.weight_decay_norm": None,
    "optim.params.weight_decay_bias": None,
    "train.checkpointer.max_to_keep": None,
    "train.amp.enabled": False,
}
_HABANA_LINEAR_LAYERS = ["attention", "ff.net.*"]


def convert(arguments: Arguments, on_onnx_runtime: bool) -> Draft:
    script = arguments.script
    draft = Draft(script.recipe, _EVERYWHERE | script.fixed, [script.note] * bool(script.note))
    for name, flag in arguments.flags.items():
        if flag.becomes and not isinstance(flag.becomes, Lacking):
            value = arguments[name]
            if value is not None and value is not False:
                draft.keys[flag.becomes] = value
    for rule in (
        _model,
        _data,
        _prior,
        _adapter,
        _length,
        _schedule,
        _optimizer,
        _precision,
        _reports,
    ):
        rule(arguments, draft)
    if arguments["ort"] or on_onnx_runtime:
        draft.keys["graph.backend"] = "onnxruntime"
        if draft.keys.pop("train.activation_checkpoint.enabled", None):
            draft.notes.append("--gradient_checkpointing has no equivalent on ONNX Runtime.")
    for name in arguments.unread():  # Report only the name, because the value may be a secret.
        reason = arguments.flags[name].becomes
        fate = f"has no equivalent: {reason}" if reason else "has no effect beside these flags"
        draft.notes.append(f"--{name} {fate}.")
    return draft


def _model(arguments: Arguments, draft: Draft) -> None:
    name = str(draft.keys.get("model.model_path"))
    if name.startswith("stabilityai/stable-diffusion-2") and not hub.is_local(name):
        mirror = draft.keys["model.model_path"] = name.replace("stabilityai", "sd2-community", 1)
        draft.notes.append(f"{name} has been withdrawn. The config names its mirror, {mirror}.")


def _data(arguments: Arguments, draft: Draft) -> None:
    keys, letter = draft.keys, arguments.script.letter
    if letter == "m":
        synthetic = arguments["use_synth_data"] and "@synthetic:100000"
        keys["dataset.folder_name"] = synthetic or arguments["remote"] or arguments["local"]
    elif letter in "tT":
        keys["dataset.folder_name"] = arguments["dataset_name"] or arguments["train_data_dir"]
        if not keys["dataset.folder_name"]:
            raise UserError("The script needs --dataset_name or --train_data_dir.")
        for column in ("image_column", "caption_column"):
            # Leave default columns unset. They are found automatically, and an image folder has no
            # such columns.
            if (name := arguments[column]) != arguments.flags[column].default:
                keys[f"dataset.{column}"] = name
    elif folder := arguments["train_data_dir"]:
        keys["dataset.instance_data_root"] = folder
    if name := arguments["tokenizer_name"]:
        keys["dataset.tokenizer_pretrained_folder"] = [name]
    if workers := arguments["dataloader_num_workers"]:
        keys["dataloader.train.num_workers"] = workers
    if arguments["offset_noise"]:
        keys["train.noise_offset"] = 0.1


def _prior(arguments: Arguments, draft: Draft) -> None:
    if arguments["with_prior_preservation"]:
        if not (arguments["class_data_dir"] and arguments["class_prompt"]):
            raise UserError("--with_prior_preservation needs --class_data_dir and --class_prompt.")
        draft.keys["dataset.class_data_root"] = arguments["class_data_dir"]
        for name in ("class_prompt", "prior_loss_weight", "num_class_images"):
            draft.keys[f"dataset.{name}"] = arguments[name]


def _adapter(arguments: Arguments, draft: Draft) -> None:
    if (kind := arguments["adapter"]) in (None, "full"):
        return
    layers = ["transformer", "resnet"]
    if kind in ORTHOGONAL:
        layers = _HABANA_LINEAR_LAYERS + ["fc1", "fc2"] * arguments["train_text_encoder"]
        draft.notes.append(
            f"{kind} adapts attention and feed-forward layers here. The script adapts more."
        )
    if kind == "boft" and arguments["unet_bias"] != "none":
        draft.notes.append("--unet_bias has no equivalent: an adapter trains no bias.")
    for name, flag in arguments.flags.items() if arguments["train_text_encoder"] else ():
        if flag.becomes is SHARED and arguments[name] != arguments[f"unet{name[2:]}"]:
            draft.notes.append(f"--{name} has no equivalent: {SHARED}.")
    draft.keys |= {"model.adapter": kind, "model.adapter_layers": layers}
    for key in ("model.boft_block_size", "model.boft_block_num"):
        if draft.keys.get(key) == 0:  # In PEFT, 0 means that the other key decides.
            del draft.keys[key]


def _length(arguments: Arguments, draft: Draft) -> None:
    if arguments.script.letter == "m":
        micro = arguments["device_train_microbatch_size"] or "auto"
        draft.keys["train.train_micro_batch_size"] = micro
    elif steps := arguments["max_train_steps"]:
        draft.keys["train.train_iter"] = steps
    else:
        epochs = arguments["num_train_epochs"] * (arguments["repeats"] or 1)
        draft.keys |= {"train.train_iter": 0, "train.train_epoch": epochs}


def _schedule(arguments: Arguments, draft: Draft) -> None:
    name = arguments["lr_scheduler"] or "constant"
    if name == "polynomial":
        # Only DreamBooth's scripts pass the power on, and the others have no such flag.
        shape = (
            "WarmupPolynomialLR",
            {"end_learning_rate": 1e-7, "power": arguments["lr_power"] or 1},
        )
    elif name == "linear":
        shape = "WarmupPolynomialLR", {"end_learning_rate": 0.0}
    elif name in ("cosine", "cosine_with_restarts"):
        shape = "WarmupCosineLR", {}
    elif name in ("constant", "constant_with_warmup"):
        shape = "WarmupConstantLR", {}
    else:
        raise UserError(f"--lr_scheduler {name} is no schedule that the script can run.")
    # diffusers' "constant" has no warm-up, whatever --lr_warmup_steps says.
    if (warmup := arguments["lr_warmup_steps"] or 0) and name == "constant":
        if arguments.is_given("lr_warmup_steps"):
            draft.notes.append("--lr_warmup_steps has no effect with --lr_scheduler constant.")
        warmup = 0
    draft.keys["train.scheduler"] = Call(shape[0], {**shape[1], "warmup_factor": 0.0})
    draft.keys["train.warmup_iter"] = warmup
    if warmup and not name.startswith("constant"):
        draft.notes.append(
            f"--lr_scheduler {name} starts to decay after the warm-up. Here it starts at step 0."
        )


def _optimizer(arguments: Arguments, draft: Draft) -> None:
    if arguments["adam_beta1"] is not None:
        draft.keys["optim.betas"] = arguments["adam_beta1"], arguments["adam_beta2"]
    if arguments["use_8bit_adam"]:
        draft.keys["optim"] = Call(
            "bitsandbytes.optim.AdamW8bit", {"params": Reference("optim.params")}
        )


def _precision(arguments: Arguments, draft: Draft) -> None:
    dtype = "bf16" if arguments["bf16"] else arguments["mixed_precision"] or "no"
    if dtype not in ("no", "fp16", "bf16"):
        raise UserError(f"--mixed_precision must be no, fp16 or bf16, not {dtype}.")
    if dtype != "no":
        draft.keys |= {"train.amp.enabled": True, "train.amp.dtype": dtype}


def _reports(arguments: Arguments, draft: Draft) -> None:
    one = arguments["validation_prompt"]
    if prompts := arguments["validation_prompts"] or ([one] if one else None):
        draft.keys["train.samples.prompts"] = prompts
        if arguments["validation_epochs"]:
            draft.notes.append("--validation_epochs has no equivalent: see train.samples.period.")
    wanted = arguments["report_to"]
    if arguments["wandb_name"] or arguments["wandb_project"]:
        wanted = "wandb"
    for writer, package in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
        if wanted not in (writer, "all"):
            continue
        # The scripts also continue without a tracker if it is not installed.
        if importlib.util.find_spec(package):
            draft.keys[f"train.writers.{writer}"] = True
        else:
            draft.notes.append(f"train.writers.{writer} stays off: {package} is not installed.")
    if wanted not in (None, "tensorboard", "wandb", "all"):
        draft.notes.append("--report_to has no equivalent, except for tensorboard and wandb.")
