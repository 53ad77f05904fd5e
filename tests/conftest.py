import gc
import getpass
import os
import shutil
import tempfile

import networks
import pytest
from harness import ENGINE, PROMPT, made_by, write_noise_images
from hypothesis import settings

from latentloom.cli import main
from latentloom.system import console
from latentloom.system.host import IS_WINDOWS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Each collection would visit the frameworks' million lasting objects.
gc.set_threshold(100_000)
# Test files run side by side, and no test may reach a real hub.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
# Tests have caches of their own, and should not each compile afresh.
COMPILED = os.path.join(tempfile.gettempdir(), f"compiled-{getpass.getuser()}")
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", COMPILED)
# These start first, so that the workers end together.
SLOWEST = {
    f"test_{name}"
    for name in (
        *("same_losses", "ray", "resume", "runs", "learning", "failures", "gpu", "vram"),
        *("export", "oneflow_engine", "both_engines", "machines", "speed", "formats"),
        *("flow", "flow_runs", "memory_planner"),
    )
}
# The other files use Linux's signals, namespaces and links.
ON_WINDOWS = ("systems/test_*.py", "weights/test_*.py")


def pytest_ignore_collect(collection_path):
    if IS_WINDOWS and collection_path.match("test_*.py"):
        return not any(map(collection_path.match, ON_WINDOWS)) or None


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the GPU's tests, and no others")
    parser.addoption("--wine", action="store_true", help="run the tests that start Wine too")
    parser.addoption("--slow", action="store_true", help="run the slow tests too")


def pytest_configure(config):
    if not config.getoption("gpu"):  # The others' figures are a CPU's.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(config, items):
    def runs_here(item):
        is_wanted = not item.get_closest_marker("gpu")
        if config.getoption("gpu"):
            is_wanted = bool(item.get_closest_marker("gpu") or item.get_closest_marker("rehearsed"))
        for extra in filter(item.get_closest_marker, ("slow", "wine")):
            is_wanted = is_wanted and config.getoption(extra)
        is_wanted = is_wanted and (IS_WINDOWS or not item.get_closest_marker("windows"))
        return is_wanted and all(mark.args == (ENGINE,) for mark in item.iter_markers("engine"))

    config.hook.pytest_deselected(items=[item for item in items if not runs_here(item)])
    items[:] = sorted(filter(runs_here, items), key=lambda item: item.path.stem not in SLOWEST)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    os.environ["LATENTLOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_stale_screen():
    yield
    console.log.handlers.clear()  # `main` points it at a stream that pytest then closes.


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache for one test."""
    monkeypatch.setenv("LATENTLOOM_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def sealed(tmp_path_factory):
    """Options for `Started` under which Ray or a cloud's SDK can contact nothing."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    quiet = dict(RAY_USAGE_STATS_ENABLED=0, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0)
    quiet["RAY_worker_niceness"] = 0  # At Ray's usual low priority, other tests would starve it.
    with networks.loopback_only() as network:
        yield dict(network=network, late=dict(quiet, HOME=home, GLOO_SOCKET_IFNAME="lo"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """An epsilon model with random weights and a safety checker, as current diffusers saves it."""
    return shutil.copytree(
        made_by("make_tiny_model.py"), tmp_path_factory.mktemp("tiny"), dirs_exist_ok=True
    )


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """A folder with a small random sd1, sd2 and sdxl."""
    return shutil.copytree(
        made_by("make_families.py"), tmp_path_factory.mktemp("families"), dirs_exist_ok=True
    )


@pytest.fixture(scope="session")
def flow_models():
    """A folder with a miniature of each flow-matching family. Tests only read it."""
    return made_by("make_flow.py")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_noise_images(tmp_path_factory.mktemp("photos"), 3)


@pytest.fixture(scope="session")
def tiny_flags(tiny, photos):
    return [f"--model={tiny}", f"--data={photos}", f"--prompt={PROMPT}", "--size=16"]


@pytest.fixture
def refusal(capfd, tmp_path, monkeypatch):
    """Run a command that must end with status 2, and give its message."""
    monkeypatch.chdir(tmp_path)

    def refused(*arguments):
        assert main(list(map(str, arguments))) == 2
        message = capfd.readouterr().err
        assert message.startswith("error: ") and "Traceback" not in message
        return message

    return refused
