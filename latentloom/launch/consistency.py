"""Make sure that every machine is about to train the same run."""

import dataclasses
import json
from typing import Any

from latentloom.launch.peers import Peers
from latentloom.runs import identity
from latentloom.runs.job import Job
from latentloom.system.errors import UserError, listing

# These fields and the run's identity decide when the ranks wait for each other.
_PLAN_FIELDS = (
    *(
        "engine",
        "compiled",
        "backend",
        "precision",
        "zero_stage",
        "spare_zero_stage",
        "checkpointed_share",
        "offloaded_share",
    ),
    *("micro_batch", "save_period"),
)


def check_consistency(job: Job, peers: Peers, flags: dict[str, Any]) -> Job:
    """Check that all machines agree on the job. Their paths may differ.

    The returned job caches only the components that every machine has room to cache.
    """
    train = job.settings.train
    facts = job.identity | flags | {f"the plan's {x}": getattr(job.plan, x) for x in _PLAN_FIELDS}
    facts |= {
        "the device": job.plan.hardware.device,
        "train.train_micro_batch_size": train.train_micro_batch_size,
        "train.activation_checkpoint": repr(train.activation_checkpoint),
        "train.offload": repr(train.offload),
        "train.fused_backward": train.fused_backward,
        "train.evaluation": repr(dataclasses.replace(train.evaluation, data=None)),
        "train.evaluation.data": job.validation_corpus and job.validation_corpus.fingerprint(),
        "train.load_weight": bool(train.load_weight),
        "train.samples": repr(dataclasses.replace(train.samples, reference=None)),
        "train.adapter_files": repr(train.adapter_files),
        "train.keep_best": repr(dataclasses.replace(train.keep_best, dino=None, clip=None)),
    }
    # The first machine's facts also go through JSON. Otherwise its tuples would differ from the
    # other machines' lists.
    everyone = peers.exchange([json.loads(json.dumps(facts)), job.caching.components])
    for index, (theirs, _) in enumerate(everyone):
        if changes := identity.differences(everyone[0][0], theirs):
            raise UserError(
                f"Machine {index} would train another run than machine 0. Give all the same "
                f"command, model and data. Going from 0 to {index}:{listing([*changes.values()])}"
            )
    components = tuple(
        component
        for component in job.caching.components
        if all(component in x for _, x in everyone)
    )
    return dataclasses.replace(job, caching=job.caching._replace(components=components))
