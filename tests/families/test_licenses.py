"""A model's license comes from its own card or header."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from latentloom.families import licenses

MIT, LINK = {"license": "mit"}, "https://example.org/terms"


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("---\nlicense: mit\ntags: [a]\n---\n# Title\n---\nlicense: other\n---\n", MIT),
        ("---\r\nlicense: mit\r\n---\r\n", MIT),
        (f"---\nlicense: mit\nlicense_link: {LINK}\n---\n", MIT | {"license_link": LINK}),
        ("---\nlicense: mit\nlicense_link: LICENSE.md\n---\n", MIT),
        ("# No header\nlicense: mit\n", {}),
        ("---\nlicense: [unclosed\n---\n", {}),
        ("---\n- a list\n---\n", {}),
    ],
)
def test_a_folder_s_license_is_in_its_card_s_header(card, expected, tmp_path):
    assert licenses.of_model(None, tmp_path) == {}
    (tmp_path / "README.md").write_bytes(card.encode())
    assert licenses.of_model(None, tmp_path) == expected


def test_a_single_file_does_not_take_the_license_of_its_configs(tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    save_file(weights := {"x": np.ones(1)}, plain := tmp_path / "plain.safetensors")
    save_file(weights, marked := tmp_path / "marked.safetensors", {"modelspec.license": "Terms"})
    assert licenses.of_model(plain, tmp_path) == {}
    assert licenses.of_model(marked, tmp_path) == {"license": "other", "license_name": "Terms"}
