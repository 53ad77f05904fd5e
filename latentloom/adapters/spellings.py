"""Every name under which a trainer may have stored a layer's adapter."""

from collections.abc import Iterable

from latentloom.families.pretrained import PretrainedModel


class Spellings:
    """Dots and underscores are treated alike, since kohya's names replace dots with underscores."""

    def __init__(self, base: PretrainedModel, modules: Iterable[str]) -> None:
        self._modules = {_flat(name): module for name, module in base.adapter_names(modules)}

    def module(self, name: str) -> str | None:
        """The qualified name of the layer that `name` means."""
        return self._modules.get(_flat(name))


def _flat(name: str) -> str:
    return name.replace(".", "_")
