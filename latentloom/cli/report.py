"""Write a run's curves, samples, scores and config as one HTML page."""

import argparse
import logging
from pathlib import Path

from latentloom.atomic import write_text
from latentloom.errors import UserError
from latentloom.report.page import page
from latentloom.runs.folder import RunFolder

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN_DIR")
    parser.add_argument("--out", type=Path, help="default: report.html in the run's folder")


def run(arguments: argparse.Namespace) -> None:
    folder = RunFolder(arguments.run)
    if not folder.config.is_file():
        raise UserError(f"{folder.path} holds no run. Give the folder that train wrote to.")
    out = arguments.out or folder.path / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report is one page. End --out in .html, unlike {out}.")
    write_text(out, page(folder))
    log.info("Wrote %s", out)
