"""Hydra's composition of a config file with its `defaults:` groups."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from prefect_reprise.tasks.config.hydra_values import LAUNCHER_ADVICE
from prefect_reprise.tasks.config.overrides import Override, parse_override
from prefect_reprise.tasks.config.yaml_files import parse_yaml, read_text
from rank_runtime.errors import BadInput
from rank_runtime.wording import did_you_mean


class _ConfigSource(FileConfigSource):
    """A Hydra config source that reads files with our YAML reader."""

    @staticmethod
    def scheme() -> str:
        return "reprise"

    def _file(self, config_path: str) -> Path:
        names = (config_path, f"{config_path}.yaml", f"{config_path}.yml")
        paths = [Path(self.path, name) for name in names]
        return next((path for path in paths if path.is_file()), paths[1])

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        text = read_text(path)
        content = parse_yaml(text, path)
        if not isinstance(content, dict | list | None):
            raise BadInput(f"{path} holds no keys. A config has lines such as `runner:`.")
        try:
            config = OmegaConf.create(content or {})
        except OmegaConfBaseException as error:
            raise BadInput(f"{path}: {error.full_key}: {first_line(error)}") from None
        return ConfigResult(self.provider, self.full_path(), config, self._get_header_dict(text[:512]))


def first_line(error: Exception) -> str:
    """Return an error's first line. OmegaConf adds further lines about its own internals."""
    return str(error).strip().partition("\n")[0]


def compose(path: Path, arguments: Sequence[str]) -> tuple[dict[str, Any], list[Override]]:
    """Return the composed config, not yet interpolated, and the overrides that remain to be applied.

    Hydra gets only the overrides that choose a group's option. The others must win over files and sweep entries
    that are merged later.
    """
    if not path.is_file():
        neighbours = (str(each) for each in path.parent.glob("*.y*ml"))
        raise BadInput(f"There is no config file {path}.{did_you_mean(str(path), neighbours)}")
    overrides = [parse_override(text) for text in arguments]
    group_choices = [each for each in overrides if chooses_a_group(each, path.parent)]
    setup_globals()
    Plugins.instance().register(_ConfigSource)
    loader = ConfigLoaderImpl(create_config_search_path(f"{_ConfigSource.scheme()}://{path.parent}"))
    try:
        with warnings.catch_warnings(action="ignore"):
            config = loader.load_configuration(path.name, [each.text for each in group_choices], RunMode.RUN)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        if re.search(r"hydra[./]launcher|LauncherConf", f"{error} {error.__cause__}"):
            raise BadInput(f"{path}: {LAUNCHER_ADVICE}") from None
        raise BadInput(f"{path}: {str(error).partition('Config search path')[0].strip()}") from None
    content: Any = OmegaConf.to_container(config)
    del content["hydra"]
    return content, [each for each in overrides if each not in group_choices]


def chooses_a_group(override: Override, config_folder: Path) -> bool:
    """True if the override's key is a folder of options beside the config."""
    folder = config_folder / override.key.partition("@")[0]
    return not isinstance(override.value, dict) and any(folder.glob("*.y*ml"))
