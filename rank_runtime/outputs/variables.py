"""The environment variables of a run, which stay those of its launch whichever shell resumes it."""

import os
import re
from collections.abc import Mapping

from rank_runtime.outputs.journal import Kind, names_of, read_events
from rank_runtime.record.files import check_version, digest_of, read_json, with_version, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import is_secret, looks_random, redact
from rank_runtime.slurm.environment import is_of_the_job

# These say how this login reaches things, and the launch's would be stale.
_OF_THE_LOGIN = re.compile(
    r"(SSH|KRB5|DBUS|XDG_(RUNTIME|SESSION)|X509|AWS|REPRISE|TMUX).*|(HTTPS?|ALL|NO)_PROXY"
    r"|DISPLAY|XAUTHORITY|HOSTNAME|TERM|PWD|OLDPWD|SHLVL|_",
    re.IGNORECASE,
)
HIDDEN = "<hidden "


def belongs_to_the_run(name: str, value: str) -> bool:
    """False for secrets, and for what describes a job or a login."""
    return not (is_of_the_job(name) or _OF_THE_LOGIN.fullmatch(name) or is_secret(name, value))


def store_variables(run: RunFolder, env: Mapping[str, str] = os.environ) -> None:
    """Only the owner can read the file, and it never goes to S3, since a secret may have any name."""
    own = {
        name: value
        for name, value in env.items()
        if belongs_to_the_run(name, value) and redact(value) == value
    }
    others = sorted(env.keys() - own.keys())
    write_json(run.variables_file, with_version({"variables": own, "left_out": others}), mode=0o600)


def with_launch_variables(run: RunFolder) -> dict[str, str]:
    """Return this process's environment with the run's variables in place of its own. Older formats have none."""
    if not os.access(run.variables_file, os.R_OK):
        return dict(os.environ)
    stored = check_version(read_json(run.variables_file), run.variables_file)
    current = os.environ.items()
    kept = {
        name: value
        for name, value in current
        if name in stored["left_out"] or not belongs_to_the_run(name, value)
    }
    return kept | dict(stored["variables"])


def as_recorded(value: str) -> str:
    """Return the form for the journal, which goes to S3: a digest, if the value could be a key."""
    is_plain = not looks_random(value) and redact(value) == value and len(value) < 1000
    return value if is_plain else f"{HIDDEN}{digest_of(os.fsencode(value))[:8]}>"


def variables_read(run: RunFolder) -> dict[str, str | None]:
    """Return the variables that the project's own code has asked for, as recorded. None means that it was unset."""
    entries = names_of(Kind.READ_VARIABLE, read_events(run, *run.elements_and_reducer))
    return {
        name: value if is_set else None for name, is_set, value in (each.partition("=") for each in entries)
    }
