"""Print the planner's table for docs/memory.md: memory_table.py [ARCHITECTURE ...]

Each cell is the plan of `latentloom train character --dry-run --vram N`, for one square image
at the model's native size. Only the architectures' configs are written.
"""

import os
import sys
import tempfile
from pathlib import Path

CARDS, RAM, GIB = (8, 12, 16, 24), 64, 2**30


def print_table(names: list[str], work: Path) -> None:
    # A model in Hugging Face's cache can be planned without its weights.
    os.environ.update(HF_HUB_CACHE=str(work), HF_HUB_OFFLINE="1")
    from latentloom import load_config
    from latentloom.benchmark.architectures import ARCHITECTURES
    from latentloom.benchmark.inputs import write_images
    from latentloom.config.files import resolve
    from latentloom.config.shorthand import Shorthand
    from latentloom.system.devices import Hardware
    from latentloom.training.memory_planner import forecasts
    from latentloom.training.preflight import prepare

    for name in names or ARCHITECTURES:
        architecture, commit, cells = ARCHITECTURES[name], "0" * 40, []
        (snapshot := work / f"models--planned--{name}/snapshots/{commit}").mkdir(parents=True)
        architecture.family.write_descriptions(snapshot, architecture.components)
        write_images(work / name, 1, architecture.size)
        config = load_config("character")
        Shorthand(model=f"planned/{name}", data=str(work / name), trigger="ohwx").apply(config)
        config.model.revision = commit
        config.train.samples.captions = 0
        for card in CARDS:
            hardware = Hardware("cuda", "GPU", 1, has_bf16=True, memory=card * GIB)
            found = forecasts(prepare(resolve(config), "torch", hardware, 1), RAM * GIB)[-1]
            plan = found.plan
            offloaded = f"{plan.offloaded_share:.0%} offloaded, {found.ram / GIB:.0f} GiB of RAM"
            savings = {
                "checkpointing": plan.checkpointed_share and not plan.offloaded_share,
                offloaded: plan.offloaded_share,
                f"`{found.flags}`": found.flags,
            }
            cell = ", ".join([f"{found.training / GIB:.1f} GiB", *filter(savings.get, savings)])
            cells.append(cell if found.fits else "does not fit")
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print_table(sys.argv[1:], Path(folder))
