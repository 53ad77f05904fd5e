"""Whatever a release has offered stays. public_surface.txt lists it: only ever add lines there."""

import argparse
import inspect

import pytest
from harness import ROOT

import latentloom
from latentloom import cli
from latentloom.config.files import resolve

RECIPES = "text_to_image dreambooth prior_preservation lora boft textual_inversion pretrain"
RECIPES += " character style"


def python_names():
    for name in latentloom.__all__:
        yield f"name {name}"
        if (target := getattr(latentloom, name)) is not latentloom.UserError:
            for place, argument in enumerate(inspect.signature(target).parameters.values()):
                is_positional = argument.kind is argument.POSITIONAL_OR_KEYWORD
                yield f"argument {name} {argument.name}{f' at {place}' * is_positional}"


def flags():
    for name, command in cli.COMMANDS.items():
        yield f"command {name}"
        command.configure(parser := argparse.ArgumentParser(add_help=False))
        for action in parser._actions:
            for flag in action.option_strings:
                yield f"flag {name} {flag}"
                yield from (f"flag {name} {flag}={choice}" for choice in action.choices or ())


def config_keys():
    def keys(node, path):
        for name, value in node.items():
            yield from keys(value, f"{path}{name}.") if isinstance(value, dict) else [path + name]

    for recipe in RECIPES.split():
        yield f"recipe {recipe}"
        yield from (f"key {key}" for key in keys(resolve(latentloom.load_config(recipe)), ""))


def routes():
    from latentloom.families.registry import find_model
    from latentloom.serving.app import create_app
    from latentloom.serving.server_config import Limits, ServerConfig

    app = create_app(ServerConfig(find_model("@demo"), {}, Limits(64, 20, 1, 1, 1)))
    yield from (f"route {method} {route.path}" for route in app.routes for method in route.methods)
    for name, schema in app.openapi()["components"]["schemas"].items():
        yield from (f"field {name} {field}" for field in schema["properties"])


@pytest.mark.engine("torch")
def test_nothing_public_has_gone_and_all_of_it_is_listed():
    listed = set((ROOT / "tests/public_surface.txt").read_text().splitlines())
    found = {*python_names(), *flags(), *config_keys(), *routes()}
    assert not sorted(listed - found), "Users' programs depend on these."
    assert not sorted(found - listed), "Add these to public_surface.txt, if they are to be public."
