"""Credentials stay out of configs, because a config is saved, logged and shared."""

import os
import re
from typing import Any

from latentloom.system.errors import UserError

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_SECRET = re.compile(r"\bhf_[A-Za-z0-9]{30,}|://[^/@\s]*:[^/@\s]+@")


def refuse_secrets(value: Any, key: str = "") -> None:
    if isinstance(value, dict):
        for name, item in value.items():
            refuse_secrets(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            refuse_secrets(item, f"{key}[{index}]")
    elif isinstance(value, str):
        tokens = filter(None, map(os.environ.get, _TOKEN_VARIABLES))
        if _SECRET.search(value) or any(len(token) > 8 and token in value for token in tokens):
            raise UserError(
                f"{key} holds a token or a password, which would be saved with the run. "
                "Take it out, and give it through the environment, for instance as HF_TOKEN."
            )
