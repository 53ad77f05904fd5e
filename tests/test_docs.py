"""The docs list the public surface and the limits that the code has."""

import argparse
import ast
import dataclasses
import re
import sys
from collections import Counter

import pytest
from harness import DATASET, ROOT, run

import latentloom
from latentloom import cli
from latentloom.config.files import resolve
from latentloom.families.registry import BUILT_IN
from latentloom.runs import capabilities
from latentloom.serving.messages import Generation
from latentloom.system.devices import DEVICES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Where in a config each public class's arguments go.
PLACES = {
    "StableDiffusion": "model",
    "TrainLoader": "dataloader.train",
    "TXTDataset": DATASET,
    "DreamBoothDataset": DATASET,
    "AdamW": "optim",
    "OptimizerParams": "optim.params",
    **{name: "train.scheduler" for name in latentloom.__all__ if name.startswith("Warmup")},
}


def page(name):
    return (ROOT / "docs" / name).read_text()


def section(text, heading):
    """What stands under a second-level heading."""
    (found,) = re.findall(rf"^## {re.escape(heading)}\n(.*?)(?=^## |\Z)", text, re.M | re.S)
    return found


def listed(text, column):
    """The code spans in the first column of each table whose first column has this title."""
    tables = re.findall(rf"^\| {column} \|.*\n\|[-|]+\n((?:\|.*\n)+)", text, re.M)
    cells = (row.split("|")[1] for table in tables for row in table.splitlines())
    return [span for cell in cells for span in re.findall(r"`([^`]+)`", cell)]


def prose(file):
    return re.sub(r"^```.*?^```", "", file.read_text(), flags=re.M | re.S)


def anchors(file):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(file), re.M)
    slugs = Counter(re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def links(file):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(file)))
    return [target for target in targets if "://" not in target]


def test_the_support_table_is_the_code_s():
    rows = re.findall(r"^\| `(.+)` \| (yes|refused) \| (yes|refused) \|$", page("engines.md"), re.M)
    assert rows == [
        (limit.setting, *("yes" if e in limit.engines else "refused" for e in ("torch", "oneflow")))
        for limit in capabilities.LIMITS
    ]


def test_the_family_table_is_the_code_s():
    table = section(page("engines.md"), "Model families")
    assert re.findall(r"^\| (.+) \| (yes|refused) \| (yes|refused) \|$", table, re.M) == [
        (family.title, *("yes" if e in family.engines else "refused" for e in ("torch", "oneflow")))
        for family in BUILT_IN
    ]


def test_the_architecture_page_names_members_that_exist():
    seams = {
        "PretrainedModel": "families.pretrained",
        "Objective": "families.objective",
        "Tokenizer": "families.tokenizer",
        "FamilyModel": "model.families.interface",
        "Method": "adapters.methods.interface",
        "Source": "data.sources.interface",
        "Engine": "engines.interface",
    }
    blocks = re.findall(r"^class (\w+).*\n((?:    .*\n|\n)+)", page("architecture.md"), re.M)
    assert {name for name, _ in blocks} == set(seams)
    for name, body in blocks:
        source = (ROOT / "latentloom" / f"{seams[name].replace('.', '/')}.py").read_text()
        (real,) = (x for x in ast.parse(source).body if getattr(x, "name", None) == name)
        methods = {
            x.name: [argument.arg for argument in x.args.args[1:]]
            for x in real.body
            if isinstance(x, ast.FunctionDef)
        }
        for method, arguments in re.findall(r"def (\w+)\((.*?)\)", body):
            assert methods[method] == re.findall(r"\w+", arguments), f"{name}.{method}"


def test_the_device_table_is_the_code_s():
    rows = re.findall(
        r"^\| `(\w+)` \| `(\w+)` \| `(\w+)` \| `?(\w*)`? ?\|", page("engines.md"), re.M
    )
    assert rows == [
        (k, x.compiler, x.process_group, x.ray_resource or "") for k, x in DEVICES.items()
    ]


def test_every_field_of_a_request_is_documented():
    assert sorted(listed(page("serving.md"), "Field")) == sorted(Generation.model_fields)


def test_every_config_key_is_documented():
    def keys(node, prefix=""):
        for name, value in node.items():
            if isinstance(value, dict):
                yield from keys(value, f"{prefix}{name}.")
            elif name != "_target_":
                yield prefix + name

    names = {"train.scheduler", *keys(resolve(latentloom.load_config("lora")))}
    for name in latentloom.__all__:
        if dataclasses.is_dataclass(target := getattr(latentloom, name)):
            names |= {f"{PLACES[name]}.{field.name}" for field in dataclasses.fields(target)}
    assert sorted(listed(page("config.md"), "Key")) == sorted(names)


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_flag_is_documented(command):
    cli.COMMANDS[command].configure(parser := argparse.ArgumentParser(add_help=False))
    flags = [flag for action in parser._actions for flag in action.option_strings]
    rows = listed(section(page("commands.md"), f"`latentloom {command}`"), "Flag")
    assert sorted(row.split()[0] for row in rows) == sorted(flags)


def test_every_public_name_is_documented():
    names = listed(page("python.md"), "Name")
    assert sorted(names) == sorted(latentloom.__all__)


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_every_link_leads_somewhere(file):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = file.parent / path if path else file
        return target.exists() and (not anchor or anchor in anchors(target))

    assert not [link for link in links(file) if not resolves(link)]


def test_the_readme_lists_every_page():
    rows = re.findall(r"^\| \[.+?\]\((docs/\w+\.md)\) \|", PAGES[0].read_text(), re.M)
    assert sorted(ROOT / row for row in rows) == PAGES[1:]


def test_every_page_that_the_code_names_exists():
    sources = (x for name in ("latentloom", "configs") for x in (ROOT / name).rglob("*.py"))
    named = {name for file in sources for name in re.findall(r"docs/\w+\.md", file.read_text())}
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_the_core_loads_no_framework():
    heavy = "{'torch', 'oneflow', 'diffusers', 'transformers', 'ray', 'fastapi', 'azure'}"
    script = f"import sys, latentloom.cli; print({heavy} & set(sys.modules))"
    assert run(sys.executable, "-c", script).stdout == "set()\n"
