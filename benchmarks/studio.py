"""How soon the studio shows a dataset of 10,000 images, and a run of 200,000 steps.

Each figure is the time in Chromium from opening the address until the screen is drawn.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

IMAGES, STEPS, REPEATS = 10_000, 200_000, 3
LATENTLOOM = sys.executable, "-m", "latentloom"
# For each screen, its address and what shows that it is drawn.
SCREENS = {
    f"{IMAGES:,} images": (
        "#dataset?path=photos",
        "[...document.querySelectorAll('.whole img')].slice(0, 10).filter(x => x.naturalWidth)"
        ".length == 10",
    ),
    f"{STEPS:,} steps": ("#run?path=run", "document.querySelector('canvas')"),
}


def write_dataset(folder: Path) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(IMAGES):
        pixels = rng.integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((384 + 64 * (number % 5), 512)).save(
            folder / f"{number}.jpg"
        )
        (folder / f"{number}.txt").write_text(f"a pattern of soft colors, number {number}")


def write_run(folder: Path) -> None:
    """A real run of two steps, whose record is then repeated."""
    words = "train", "lora", "--demo", "--steps=2", "graph.enabled=False", f"--out={folder}"
    subprocess.run([*LATENTLOOM, *words], check=True, capture_output=True)
    record = json.loads((file := folder / "metrics.json").read_text().splitlines()[0])
    lines = (json.dumps(record | {"iteration": n, "loss": 1 / (n + 1)}) for n in range(STEPS))
    file.write_text("\n".join(lines) + "\n")


def seconds_to_show(link: str, address: str, is_drawn: str) -> float:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(bypass_csp=True)
        began = time.perf_counter()
        page.goto(link + address)
        page.wait_for_function(is_drawn, timeout=600_000)
        return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        write_dataset(Path(home, "photos"))
        write_run(Path(home, "run"))
        command = *LATENTLOOM, "ui", home, "--port=0", "--no-browser"
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as studio:
            try:
                assert studio.stdout
                (link,) = re.findall(r"http\S+", studio.stdout.readline())
                for name, screen in SCREENS.items():
                    first, *later = (seconds_to_show(link, *screen) for _ in range(1 + REPEATS))
                    print(f"{name}: {first:.2f} s at first, then {max(later):.2f} s at most")
            finally:
                studio.terminate()


if __name__ == "__main__":
    main()
