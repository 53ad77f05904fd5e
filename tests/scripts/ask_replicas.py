"""ADDRESS OUT: ask a server for images from several clients, from inside its network."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from PIL import Image

sys.path.append(str(Path(__file__).parent.parent))
from serving_samples import KEY, ask, nearest, references

address, out = sys.argv[1:]
client = openai.OpenAI(base_url=f"http://{address}/v1", api_key=KEY, max_retries=0)
assert [model.id for model in client.models.list()] == ["base", "red", "blue"]
wanted = references(client)
with ThreadPoolExecutor(8) as clients:
    choices = [*wanted] * 3
    images = clients.map(lambda choice: ask(client, *choice)[0], choices)
    assert [nearest(wanted, image) for image in images] == choices
with pytest.raises(openai.AuthenticationError):
    client.with_options(api_key="wrong").models.list()
with pytest.raises(openai.BadRequestError, match="steps"):
    ask(client, "red", 0, steps=999)
Image.fromarray(ask(client, "blue", 3)[0]).save(out)
