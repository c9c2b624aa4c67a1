"""The paths outside its folder that a run names."""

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
_OWN = "<run id>"
_NO_OUTPUT = re.compile(
    r"~|/(tmp|var|var/tmp|home)?|/(dev|proc|sys|usr|etc|run|bin|lib|lib64|var/(log|run))(/.*)?"
)
_NAMES_NO_OUTPUT = re.compile(
    r"job\.(?!env\.|runner_state_path)"
    r"|job\.env\.((PYTHON|LD_LIBRARY_|LIBRARY_|C)?PATH$|(HF|TORCH|TRITON|CUDA|JAVA|XDG_\w+)_HOME$|.*(CACHE|TMP))"
)
_SETS_A_VARIABLE = re.compile(r"\b(\w+)=(\S+)")
_MAY_HOLD_PATHS = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".gin", ".cfg", ".ini")
_MAX_SOURCE = 256 << 10


def in_config(run: RunFolder) -> list[str]:
    """As they are written in the config and the arguments, and the targets of links. Those can be redirected."""
    changes = (change for each in (run.configs.changes or {}).values() for change in each)
    trees = [run.config, *({".".join(map(str, each["path"])): each.get("value")} for each in changes)]
    values = (pair for tree in trees for pair in dotted(tree))
    texts = {
        value: None for key, value in values if isinstance(value, str) and not _NAMES_NO_OUTPUT.match(key)
    }
    found = [*(place for text in texts for place in _places_in(text)), *run.facts.input_links.values()]
    return [place for place in dict.fromkeys(found) if _is_outside(run, place)]


def inputs(run: RunFolder) -> list[str]:
    return [facts["path"] for facts in read_yaml(run.job_env_file)["inputs"].values()]


def in_code(run: RunFolder) -> dict[str, str]:
    """Those that are written in the snapshot or in a setup line, each with one place where it is."""
    setup = "\n".join(job_of(run.config).scheduler.slurm.setup)
    exported = (
        value
        for name, value in _SETS_A_VARIABLE.findall(setup)
        if not _NAMES_NO_OUTPUT.match(f"job.env.{name}")
    )
    texts = chain(_sources(run), [("job.scheduler.slurm.setup", " ".join(exported))])
    found = {
        place: name for name, text in texts for word in _PATH.findall(text) if (place := _as_place(word))
    }
    return {place: name for place, name in found.items() if _is_outside(run, place)}


def differs_by_run(place: str) -> bool:
    return _OWN in place


def path_for(run: RunFolder, place: str) -> str:
    """Where the place is for this run."""
    own_places = run.facts.rerun.own_places if run.facts.rerun else {}
    return str(
        real_path(own_places.get(place) or remap_paths(place.replace(_OWN, run.facts.run_id), own_places))
    )


def _sources(run: RunFolder) -> Iterator[tuple[str, str]]:
    """But for the config of the launch, whose values have been resolved and perhaps overridden."""
    launch_config = os.path.join(run.facts.start_folder, read_yaml(run.launch_info_file)["args_cfg_path"])
    if run.base_config_file.exists():
        yield run.base_config_file.name, run.base_config_file.read_text(errors="replace")
    with tarfile.open(run.code_archive) as archive:
        for member in archive:
            is_source = (
                member.isfile() and member.name.endswith(_MAY_HOLD_PATHS) and member.size < _MAX_SOURCE
            )
            if (
                is_source
                and member.name != os.path.normpath(launch_config)
                and (file := archive.extractfile(member))
            ):
                yield member.name, file.read().decode(errors="replace")


def _places_in(text: str) -> Iterator[str]:
    whole = re.sub(r"^[-+\w.]+=", "", text)
    # A path may hold spaces and commas, so where the whole value leads somewhere, it is one.
    is_one_path = whole.startswith(("/", "~/")) and os.path.exists(os.path.dirname(os.path.expanduser(whole)))
    for word in [whole] if is_one_path else _PATH.findall(text):
        if place := _as_place(_RUN_ID.sub(_OWN, word)):
            yield place


def _as_place(word: str) -> str:
    """Of `/out/model-{seed}.pt`, only the folder is known."""
    template = _TEMPLATE.search(word)
    return (os.path.dirname(word[: template.start()]) if template else word).rstrip("/")


def _is_outside(run: RunFolder, place: str) -> bool:
    if not place.isprintable() or len(place) > os.pathconf("/", "PC_PATH_MAX"):
        return False
    path = real_path(place)
    own = filter(None, [run.facts.root, run.facts.dump_dir])
    is_system = _NO_OUTPUT.fullmatch(place) and not place.startswith("/dev/shm/")
    return not is_system and not any(map(path.is_relative_to, own))


def real_path(place: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(place)))
