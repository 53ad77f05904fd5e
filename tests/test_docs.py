"""The docs list the public surface and the limits that the code has."""

import argparse
import dataclasses
import re
import sys

import pytest
from harness import ROOT, run

import latentloom
from latentloom import cli
from latentloom.config.files import resolve
from latentloom.runs import capabilities
from latentloom.serving.messages import Generation
from latentloom.system.devices import DEVICES


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_support_table_is_the_code_s():
    rows = re.findall(r"^\| `(.+)` \| (yes|refused) \| (yes|refused) \|$", page("engines.md"), re.M)
    assert rows == [
        (limit.setting, *("yes" if e in limit.engines else "refused" for e in ("torch", "oneflow")))
        for limit in capabilities.LIMITS
    ]


def test_the_device_table_is_the_code_s():
    rows = re.findall(
        r"^\| `(\w+)` \| `(\w+)` \| `(\w+)` \| `?(\w*)`? ?\|", page("engines.md"), re.M
    )
    assert rows == [
        (k, x.compiler, x.process_group, x.ray_resource or "") for k, x in DEVICES.items()
    ]


def test_every_field_of_a_request_is_documented():
    assert not [name for name in Generation.model_fields if f"`{name}`" not in page("serving.md")]


def test_every_config_key_is_documented():
    def keys(node):
        for name, value in node.items():
            yield from keys(value) if isinstance(value, dict) else [name]

    targets = filter(dataclasses.is_dataclass, map(vars(latentloom).get, latentloom.__all__))
    names = {field.name for target in targets for field in dataclasses.fields(target)}
    names |= set(keys(resolve(latentloom.load_config("lora")))) - {"_target_"}
    assert not [name for name in names if not re.search(rf"[`.(\s]{name}\b", page("config.md"))]


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_flag_is_documented(command):
    cli.COMMANDS[command].configure(parser := argparse.ArgumentParser(add_help=False))
    flags = [flag for action in parser._actions for flag in action.option_strings]
    assert not [flag for flag in flags if f"`{flag}" not in page("commands.md")]


def test_every_public_name_is_documented():
    assert not [name for name in latentloom.__all__ if f"`{name}" not in page("commands.md")]


def test_the_core_loads_no_framework():
    heavy = "{'torch', 'oneflow', 'diffusers', 'transformers', 'ray', 'fastapi', 'azure'}"
    script = f"import sys, latentloom.cli; print({heavy} & set(sys.modules))"
    assert run(sys.executable, "-c", script).stdout == "set()\n"
