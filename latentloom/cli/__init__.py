"""The `latentloom` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from latentloom.cli import (
    benchmark,
    cache,
    caption,
    class_images,
    compare,
    evaluate,
    export,
    from_flags,
    generate,
    inspect,
    report,
    serve,
    submit,
    train,
    ui,
)
from latentloom.launch.failures import ChildFailed
from latentloom.system import console
from latentloom.system.errors import UserError, explain_full_disk
from latentloom.system.stopping import Stopped
from latentloom.system.version import __version__

COMMANDS = {
    "train": train,
    "ui": ui,
    "generate": generate,
    "serve": serve,
    "export": export,
    "evaluate": evaluate,
    "compare": compare,
    "report": report,
    "inspect": inspect,
    "caption": caption,
    "benchmark": benchmark,
    "cache": cache,
    "class-images": class_images,
    "submit": submit,
    "from-flags": from_flags,
}


def main(argv: Sequence[str] | None = None) -> int:
    console.use_utf8()
    name, arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    # A config may import transformers, which would otherwise warn about its own installation.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    console.show_log(sys.stdout)
    try:
        with explain_full_disk():
            COMMANDS[name].run(arguments)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except ChildFailed as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.number
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def _parse(argv: list[str]) -> tuple[str, argparse.Namespace]:
    top = argparse.ArgumentParser("latentloom", description="Fine-tune Stable Diffusion.")
    top.add_argument("--version", action="version", version=f"latentloom {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        about = module.__doc__
        module.configure(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    if not argv or argv[0] not in COMMANDS:
        top.parse_args(argv[:1] or ["--help"])  # Prints help, the version or an error, and exits.
    if argv[0] == "from-flags":
        # The remaining arguments are another program's, so keep them as they are.
        return argv[0], commands.choices[argv[0]].parse_args(argv[1:])
    # Only a parser without sub-commands can take flags and overrides in any order.
    return argv[0], commands.choices[argv[0]].parse_intermixed_args(argv[1:])
