"""The shared configs and the recipes exist once, where LiBai keeps them, and ship in the wheel."""

from setuptools import find_packages, setup

CONFIG_FOLDERS = {
    "latentloom.configs.common": "configs/common",
    "latentloom.configs.common.models": "configs/common/models",
    "latentloom.recipes": "projects/Stable_Diffusion/configs",
}

setup(
    packages=[*find_packages(include=["latentloom*"]), *CONFIG_FOLDERS],
    package_dir={"latentloom": "latentloom", **CONFIG_FOLDERS},
    package_data={
        "latentloom": ["py.typed"],
        "latentloom.azure": ["Dockerfile"],
        "latentloom.demo": ["model/**/*", "subject/*"],
        "latentloom.serving": ["page/*"],
    },
    include_package_data=False,
)
