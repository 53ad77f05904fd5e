"""The shared configs and the recipes exist once, where LiBai keeps them, and ship in the wheel."""

import sys

from setuptools import Distribution, find_packages, setup

CONFIG_FOLDERS = {
    "latentloom.configs.common": "configs/common",
    "latentloom.configs.common.models": "configs/common/models",
    "latentloom.recipes": "projects/Stable_Diffusion/configs",
}
# For OneFlow's Python only. docs/libai.md says what it does.
HOOK = (
    "lib/python3.10/site-packages",
    [f"startup/latentloom_oneflow_hook.{x}" for x in ("py", "pth")],
)


class WithData(Distribution):
    has_data = Distribution.has_data_files  # An editable install asks by this name, or skips them.


setup(
    distclass=WithData,
    packages=[*find_packages(include=["latentloom*"]), *CONFIG_FOLDERS],
    package_dir={"latentloom": "latentloom", **CONFIG_FOLDERS},
    package_data={
        "latentloom": ["py.typed"],
        "latentloom.launch.azure": ["Dockerfile"],
        "latentloom.demo": ["model/**/*", "subject/*"],
        "latentloom.serving": ["page/*"],
        "latentloom.studio": ["page/*", "page/vendor/*"],
    },
    data_files=[HOOK] if sys.version_info[:2] == (3, 10) else [],
    include_package_data=False,
)
