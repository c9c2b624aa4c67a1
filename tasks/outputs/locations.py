"""Finding the locations outside its folder that a run names, in its config, its inputs or its code."""

import os
import re
import tarfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from rank_runtime.config.paths import remap_paths
from rank_runtime.config.schema import job_of
from rank_runtime.config.trees import dotted
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder

_PATH = re.compile(r"""(?:^|(?<=[\s=,'"\[(:@])|(?<=file://)|(?<=sqlite:///))~?/(?!/)[^\s,:'"\])]+""")
_TEMPLATE = re.compile(r"\$\{|[{%*?]")
_RUN_ID = re.compile(r"\$\{job\.(timestamp_id|metadata\.run_id)\}")
_RUN_ID_PLACEHOLDER = "<run id>"
_SYSTEM_PATH = re.compile(
    r"~|/(tmp|var|var/tmp|home)?|/(dev|proc|sys|usr|etc|run|bin|lib|lib64|var/(log|run))(/.*)?"
)
_KEY_WITHOUT_OUTPUTS = re.compile(
    r"job\.(?!env\.|runner_state_path)"
    r"|job\.env\.((PYTHON|LD_LIBRARY_|LIBRARY_|C)?PATH$|(HF|TORCH|TRITON|CUDA|JAVA|XDG_\w+)_HOME$|.*(CACHE|TMP))"
)
_SETS_A_VARIABLE = re.compile(r"\b(\w+)=(\S+)")
_SOURCE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".gin", ".cfg", ".ini")
_MAX_SOURCE_BYTES = 256 << 10


def in_config(run: RunFolder) -> list[str]:
    """Return the locations in the config's values, and the targets of input links. A rerun can redirect these."""
    changes = (change for each in (run.configs.changes or {}).values() for change in each)
    trees = [run.config, *({".".join(map(str, each["path"])): each.get("value")} for each in changes)]
    values = (pair for tree in trees for pair in dotted(tree))
    strings = {
        value: None for key, value in values if isinstance(value, str) and not _KEY_WITHOUT_OUTPUTS.match(key)
    }
    found = [
        *(location for text in strings for location in _locations_in(text)),
        *run.facts.input_links.values(),
    ]
    return [location for location in dict.fromkeys(found) if _may_be_output(run, location)]


def of_inputs(run: RunFolder) -> list[str]:
    """Return the recorded path of each input."""
    return [facts["path"] for facts in read_yaml(run.job_env_file)["inputs"].values()]


def in_code(run: RunFolder) -> dict[str, str]:
    """Return the locations that are hard-coded in the snapshot or a setup line, each with one file that names it."""
    setup = "\n".join(job_of(run.config).scheduler.slurm.setup)
    exported = (
        value
        for name, value in _SETS_A_VARIABLE.findall(setup)
        if not _KEY_WITHOUT_OUTPUTS.match(f"job.env.{name}")
    )
    strings = chain(_sources(run), [("job.scheduler.slurm.setup", " ".join(exported))])
    found = {
        location: name
        for name, text in strings
        for path in _PATH.findall(text)
        if (location := _as_location(path))
    }
    return {location: name for location, name in found.items() if _may_be_output(run, location)}


def contains_run_id(location: str) -> bool:
    """True if the location has the run id in it, so that no two runs share it."""
    return _RUN_ID_PLACEHOLDER in location


def path_for(run: RunFolder, location: str) -> str:
    """Return the real path of a location for this run, with the run id filled in and a rerun's redirect applied."""
    redirects = run.facts.redirects
    return str(
        real_path(
            redirects.get(location)
            or remap_paths(location.replace(_RUN_ID_PLACEHOLDER, run.facts.run_id), redirects)
        )
    )


def _sources(run: RunFolder) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each source and config file in the snapshot.

    The launched config file is skipped, since its values may have been overridden. `in_config` has the final
    ones.
    """
    launch_config = os.path.join(run.facts.start_folder, read_yaml(run.launch_info_file)["args_cfg_path"])
    if run.base_config_file.exists():
        yield run.base_config_file.name, run.base_config_file.read_text(errors="replace")
    with tarfile.open(run.code_archive) as archive:
        for member in archive:
            is_source = (
                member.isfile() and member.name.endswith(_SOURCE_SUFFIXES) and member.size < _MAX_SOURCE_BYTES
            )
            if (
                is_source
                and (member.name.endswith(".py") or member.name != os.path.normpath(launch_config))
                and (file := archive.extractfile(member))
            ):
                yield member.name, file.read().decode(errors="replace")


def _locations_in(text: str) -> Iterator[str]:
    whole = re.sub(r"^[-+\w.]+=", "", text)
    # A path may hold spaces and commas, so a value whose parent folder exists is taken as one path.
    is_one_path = whole.startswith(("/", "~/")) and os.path.exists(os.path.dirname(os.path.expanduser(whole)))
    for path in [whole] if is_one_path else _PATH.findall(text):
        if location := _as_location(_RUN_ID.sub(_RUN_ID_PLACEHOLDER, path)):
            yield location


def _as_location(path: str) -> str:
    """Cut a path off before its first template or wildcard: `/out/model-{seed}.pt` gives `/out`."""
    template = _TEMPLATE.search(path)
    return (os.path.dirname(path[: template.start()]) if template else path).rstrip("/")


def _may_be_output(run: RunFolder, location: str) -> bool:
    """False for system paths, and for the run's own folder and dump folder."""
    if not location.isprintable() or len(location) > os.pathconf("/", "PC_PATH_MAX"):
        return False
    path = real_path(location)
    own_folders = filter(None, [run.facts.root, run.facts.dump_dir])
    is_system = _SYSTEM_PATH.fullmatch(location) and not location.startswith("/dev/shm/")
    return not is_system and not any(map(path.is_relative_to, own_folders))


def real_path(location: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(location)))
