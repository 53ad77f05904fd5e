"""CLIP's tokenizer, built directly on `tokenizers`.

The two engines' releases of transformers split apostrophes, accents and digits differently,
so the same caption would get a different loss on each engine.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from latentloom.system.cache_store import key_of
from latentloom.system.errors import UserError, blaming
from latentloom.system.json_files import read_object, write_json

_WORDS = r"'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_DEFAULT_SPECIALS = {"bos": "<|startoftext|>", "eos": "<|endoftext|>", "pad": "<|endoftext|>"}


class TokenizerFiles:
    """A tokenizer folder, whether it has vocab.json and merges.txt or only tokenizer.json."""

    NAMES = (
        *("vocab.json", "merges.txt", "tokenizer.json"),
        *("added_tokens.json", "tokenizer_config.json", "special_tokens_map.json"),
    )

    def __init__(self, folder: Path) -> None:
        with blaming(f"The tokenizer in {folder}"):
            self._read(folder)
            self.start_of_text, self.end_of_text, self.padding = (
                int(self.vocabulary[token]) for token in self.specials.values()
            )

    @property
    def digest(self) -> str:
        """A hash of everything that affects tokenization, whichever files it is stored in."""
        tables = (sorted(table.items()) for table in (self.vocabulary, self.added, self.specials))
        return key_of(*tables, self.merges)[:16]

    def _read(self, folder: Path) -> None:
        whole = _read_json(folder / "tokenizer.json")
        if (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
            self.vocabulary: dict[str, int] = _read_json(folder / "vocab.json")
            lines = (folder / "merges.txt").read_text(encoding="utf-8").splitlines()
            merges = [line for line in lines if line and not line.startswith("#version")]
        elif whole:
            self.vocabulary, merges = whole["model"]["vocab"], whole["model"]["merges"]
        else:
            raise UserError(f"{folder} has neither vocab.json with merges.txt nor tokenizer.json.")
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
        self.merges = [(first, second) for first, second in pairs]

        added = {token["content"]: token["id"] for token in whole.get("added_tokens", [])}
        added |= _read_json(folder / "added_tokens.json")
        self.added = {
            token: index for token, index in added.items() if token not in self.vocabulary
        }

        # special_tokens_map.json takes priority. Stable Diffusion 2 pads with "!", as that file
        # says, although its tokenizer_config.json names another token.
        settings = _read_json(folder / "tokenizer_config.json")
        settings |= _read_json(folder / "special_tokens_map.json")
        self.specials = {
            role: _text_of(settings.get(f"{role}_token") or default)
            for role, default in _DEFAULT_SPECIALS.items()
        }

    def write_plain(self, folder: Path, length: int) -> None:
        """Write the files that transformers 4.26 needs. Version 5 saves only tokenizer.json."""
        specials = {f"{role}_token": token for role, token in self.specials.items()}
        settings = {"tokenizer_class": "CLIPTokenizer", "model_max_length": length}
        write_json(folder / "vocab.json", self.vocabulary)
        write_json(folder / "added_tokens.json", self.added)
        write_json(folder / "tokenizer_config.json", settings | specials)
        merges = ["#version: 0.2", *map(" ".join, self.merges)]
        (folder / "merges.txt").write_bytes(("\n".join(merges) + "\n").encode())
        (folder / "tokenizer.json").unlink(missing_ok=True)


class ClipTokenizer:
    def __init__(self, folder: Path, length: int) -> None:
        files = TokenizerFiles(folder)
        self.length = length
        self._bos, self._eos, self._pad = files.start_of_text, files.end_of_text, files.padding
        try:
            bpe = models.BPE(
                files.vocabulary | files.added,
                files.merges,
                unk_token=files.specials["eos"],
                end_of_word_suffix="</w>",
            )
        except Exception as error:  # `tokenizers` raises no more specific exception.
            raise UserError(f"The tokenizer in {folder} is damaged ({error}).") from None
        self._tokenizer = Tokenizer(bpe)
        self._tokenizer.normalizer = normalizers.Sequence(
            [normalizers.NFC(), normalizers.Lowercase()]
        )
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [_split_words(), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        )
        self._tokenizer.add_special_tokens(list(files.specials.values()))
        self._tokenizer.add_tokens(list(files.added))
        self._vectors: dict[int, range] = {}

    def add(self, token: str, ids: range) -> None:
        """Make `token` expand to `ids`, which are new rows of the text encoder's embedding."""
        if self._tokenizer.token_to_id(token) is not None:
            raise UserError(
                f"{token!r} is already in the model's vocabulary. Choose another name for the new "
                f"token, such as <{token}>."
            )
        self._tokenizer.add_tokens([token])
        self._vectors[self._tokenizer.encode(token).ids[0]] = ids

    def ids(self, text: str) -> list[int]:
        pieces = self._tokenizer.encode(text).ids
        return [row for piece in pieces for row in self._vectors.get(piece, [piece])]

    def __call__(self, text: str) -> NDArray[np.int64]:
        """Token ids as [chunks, length], padded to a power-of-two number of chunks for `tiled`."""
        ids, room = self.ids(text), self.length - 2
        chunks = 1 << (max(0, len(ids) - 1) // room).bit_length()
        tokens = np.full((chunks, self.length), self._pad, np.int64)
        for number, row in enumerate(tokens):
            piece = [self._bos, *ids[number * room : (number + 1) * room], self._eos]
            row[: len(piece)] = piece
        return tokens


class ClipTokenizers:
    """A model's CLIP tokenizer, or SDXL's two, as one `Tokenizer`."""

    def __init__(self, each: Sequence[ClipTokenizer]) -> None:
        self.each, self.limit = each, each[0].length - 2

    def ids(self, text: str) -> list[int]:
        return self.each[0].ids(text)

    def __call__(self, text: str) -> NDArray[np.int64]:
        """Token ids as [chunks, length]. SDXL's two sets are concatenated along the last axis."""
        tokens = [tokenizer(text) for tokenizer in self.each]
        return np.concatenate([tiled(x, max(map(len, tokens))) for x in tokens], axis=1)


def tiled(text: NDArray[Any], chunks: int) -> NDArray[Any]:
    """Repeat a caption's tokens or encodings to fill `chunks` chunks.

    Attention gives the same result when all of its keys are repeated equally often.
    """
    return text if len(text) == chunks else np.concatenate([text] * (chunks // len(text)))


def count_words(text: str) -> int:
    """A lower bound on the token count in any CLIP vocabulary: a word is at least one token."""
    return len(_split_words().pre_tokenize_str(text.lower()))


@functools.cache
def _split_words() -> Any:
    return pre_tokenizers.Split(Regex(_WORDS), behavior="removed", invert=True)


def _text_of(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _read_json(file: Path) -> Any:
    return read_object(file) if file.is_file() else {}
