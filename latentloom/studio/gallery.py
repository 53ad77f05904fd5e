"""A dataset as the gallery shows it: `inspect`'s findings, and each image's caption and crop."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

from latentloom.data.images import decode
from latentloom.data.inspection.findings import Findings
from latentloom.data.sources.captions import Captions, Unusable
from latentloom.data.sources.folder import read_folder
from latentloom.data.sources.interface import Reading
from latentloom.data.sources.listing import is_image, list_files
from latentloom.data.survey import survey
from latentloom.families.clip_tokenizer import count_words
from latentloom.system.errors import BadSample, UserError

EXCLUDED = ".excluded"  # Training passes over hidden folders.
_CLIP_TOKENS = 75


class FolderCaptions:
    """Captions as their files have them: with their line breaks, and none from a folder's name."""

    def __init__(self, folder: Path) -> None:
        self.names = list_files(folder)
        self.images = [name for name in self.names if is_image(folder, name)]
        self._captions = Captions(folder, self.names, self.images, Reading(), None)

    def text(self, image: str) -> str:
        with suppress(Unusable):
            return "\n".join(self._captions.of(image)[0].captions)
        return ""

    def is_in_a_table(self, image: str) -> bool:
        return image in self._captions.listed


def gallery(folder: Path, size: int, buckets: int) -> dict[str, Any]:
    captions = FolderCaptions(folder)
    source = read_folder(folder, captions.names, captions.images, Reading())
    findings = Findings(source, survey(source, thorough=True), size, buckets, "white")
    # An image whose caption cannot be read is no sample, and must still be shown.
    rows = {name: {"problem": "Its caption cannot be used."} for name in captions.images}
    for index, entry in enumerate(source.entries):
        problem = findings.survey.problems.get(index)
        rows[entry.name] = {"problem": problem} if problem else _placement(findings, index)
    excluded = list_files(folder / EXCLUDED) if (folder / EXCLUDED).is_dir() else []
    return {
        "images": [{"name": x, "caption": captions.text(x), **row} for x, row in rows.items()],
        "excluded": excluded,
        "findings": findings.rows(count_words, _CLIP_TOKENS, False, "read in chunks"),
        "problems": findings.problems,
    }


def preview(file: Path, side: int) -> bytes:
    """Always encoded afresh, so that no request can fetch a file that is not an image."""
    try:
        image = decode(file.read_bytes(), at_least=side)
    except BadSample as error:
        raise UserError(f"{file.name} {error}.") from None
    image.thumbnail((side, side))
    is_small = image.width * image.height <= 512**2 and max(image.size) < side
    image.save(content := io.BytesIO(), "PNG" if is_small else "JPEG", quality=90)
    return content.getvalue()


def _placement(findings: Findings, index: int) -> dict[str, Any]:
    view = findings.view(index)
    return {"size": findings.survey.sizes[index].tolist(), "bucket": view.shape}
