"""Deploying a project's prefect.yaml without undoing what was changed in the UI.

`prefect deploy` overwrites a deployment. So each `reprise up` remembers what the file gave, and the next one makes a
three-way merge of that, the file as it is now, and the server's values.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import yaml
from prefect import get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.responses import DeploymentResponse

from prefect_reprise.flows.server import read_all
from prefect_reprise.tasks.find import folder_name, reprise_home, unique_name
from rank_runtime.errors import BadInput
from rank_runtime.record.files import read_json, write_json
from rank_runtime.secrets import redact

PREFECT = [sys.executable, "-P", "-m", "prefect"]
Settings = dict[str, Any]
"""What the UI can edit. Each parameter has a key of its own, as in `parameters.config`."""
_FIELDS = {"paused", "description", "tags", "job_variables"}
_PARAMETER = "parameters."
_PROJECT, _PAUSED_FOR = "project", "paused_for_project"


def deploy(project: Path, env: dict[str, str], *, paused: bool) -> list[str]:
    """Deploy prefect.yaml. Returns a sentence for each change from the UI that was kept or replaced.

    `paused` counts as if the file had paused every deployment.
    """
    before = {each.id: _settings_of(each) for each in _all_deployments()}
    for deployment_id in () if paused else before:
        # `prefect deploy` keeps a pause that the file does not mention, so ours has to be lifted first.
        if (_last_deployed(deployment_id) or {}).get(_PAUSED_FOR) == str(project):
            with get_client(sync_client=True) as client:
                client.resume_deployment(deployment_id)
    with _with_names_of_its_own(project) as (file, notices):
        done = subprocess.run(
            [*PREFECT, "--no-prompt", "deploy", "--all", "--prefect-file", file],
            cwd=project,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    # Also after a failure, since the entries before the bad one have been deployed.
    for deployment in (each for each in _all_deployments() if str(each.id) in done.stdout):
        deployed = _settings_of(deployment)
        from_file = deployed | ({"paused": True} if paused else {})
        last = _last_deployed(deployment.id)
        merged, said = merge_settings(last, from_file, before.get(deployment.id, from_file))
        if merged != deployed:
            _store(deployment.id, merged)
        write_json(
            _file_of(deployment.id),
            from_file | {_PROJECT: str(project), _PAUSED_FOR: str(project) if paused else None},
            mode=0o600,
        )
        notices += (redact(f"{_name_of(deployment)}: {sentence}") for sentence in said)
    if done.returncode != 0 or "Deployment '" not in done.stdout:
        ending = (done.stdout + done.stderr).strip().splitlines()[-8:]
        raise BadInput(
            "\n".join([f"Prefect could not deploy {project / 'prefect.yaml'}:", *ending, *notices])
        )
    return notices


@contextmanager
def _with_names_of_its_own(project: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield the file to deploy, in which no name is that of another project's deployment, and say what was renamed."""
    file, others, own = project / "prefect.yaml", dict[str, str](), set[str]()
    for each in _all_deployments():
        folders = {(_last_deployed(each.id) or {}).get(_PROJECT), *_folders_of(each)} - {None}
        # A project that has moved takes its deployments along.
        owner = next((folder for folder in folders if os.path.exists(f"{folder}/prefect.yaml")), None)
        if str(project) in folders:
            own.add(each.name)
        elif owner:
            others[each.name] = owner
    content, notices = None, {}
    with suppress(
        yaml.YAMLError, ValueError, AttributeError, TypeError
    ):  # Prefect says what is wrong with it.
        content = yaml.safe_load(file.read_bytes())
        for entry in content.get("deployments") or () if others or own else ():
            name = entry.get("name")
            if name in others or any(each.startswith(f"{name}-{folder_name(project)}") for each in own):
                entry["name"] = f"{name}-{unique_name(project)}"
                whose = others.get(name, "another project")
                notices[name] = f"The name {name} is taken by {whose}, so this project's is {entry['name']}."
    with tempfile.TemporaryDirectory() as folder:
        if notices:
            (file := Path(folder, file.name)).write_text(yaml.safe_dump(content, sort_keys=False))
        yield file, list(notices.values())


def _folders_of(deployment: DeploymentResponse) -> set[str | None]:
    return {options.get("directory") for step in deployment.pull_steps or () for options in step.values()}


def _file_of(deployment_id: UUID) -> Path:
    return reprise_home() / "services" / "deployed" / f"{deployment_id}.json"


def _last_deployed(deployment_id: UUID) -> Settings | None:
    return read_json(path) if (path := _file_of(deployment_id)).exists() else None


def merge_settings(
    last: Settings | None, from_file: Settings, on_server: Settings
) -> tuple[Settings, list[str]]:
    """The server's value stays, unless the file's has changed since the `last` time, or that is not known."""
    merged, notices = {}, []
    for key in sorted(from_file.keys() | on_server.keys()):
        merged[key] = new = from_file.get(key)
        old = on_server.get(key)
        if old == new or (last is not None and old == last.get(key)):
            continue
        if last is not None and new == last.get(key):
            merged[key] = old
            notices.append(f"kept the change to {key} that was made in Prefect. `prefect deploy` undoes it.")
        else:
            notices.append(f"prefect.yaml has replaced {key}, which was {json.dumps(old)}.")
    return {key: value for key, value in merged.items() if value is not None}, notices


def pause_schedules_of(projects: Collection[Path]) -> None:
    """Pause the deployments that were made from these folders, and delete the runs that they have planned."""
    for deployment in _all_deployments() if projects else ():
        if _folders_of(deployment).isdisjoint(map(str, projects)):
            continue
        planned = FlowRunFilter.model_validate(
            {"deployment_id": {"any_": [deployment.id]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
        )
        with get_client(sync_client=True) as client:
            client.pause_deployment(deployment.id)
            for flow_run in read_all(client.read_flow_runs, flow_run_filter=planned):
                if flow_run.auto_scheduled:
                    client.delete_flow_run(flow_run.id)


def deployments_on(pool: str) -> list[str]:
    """The names of the pool's deployments, such as `train/nightly`."""
    return sorted(_name_of(each) for each in _all_deployments() if each.work_pool_name == pool)


def _all_deployments() -> list[DeploymentResponse]:
    with get_client(sync_client=True) as client:
        return read_all(client.read_deployments)


def _name_of(deployment: DeploymentResponse) -> str:
    with get_client(sync_client=True) as client:
        return f"{client.read_flow(deployment.flow_id).name}/{deployment.name}"


def _settings_of(deployment: DeploymentResponse) -> Settings:
    fields = {"schedule", "active", "parameters", "slug"}
    schedules = [each.model_dump(mode="json", include=fields) for each in deployment.schedules]
    settings = {
        **deployment.model_dump(mode="json", include=_FIELDS),
        **{_PARAMETER + name: value for name, value in deployment.parameters.items()},
        "schedules": sorted(schedules, key=json.dumps),
    }
    return {key: value for key, value in settings.items() if value is not None}


def _store(deployment_id: UUID, settings: Settings) -> None:
    fields = {key: value for key, value in settings.items() if not key.startswith(_PARAMETER)}
    parameters = {key.removeprefix(_PARAMETER): settings[key] for key in settings.keys() - fields.keys()}
    with get_client(sync_client=True) as client:
        client.update_deployment(deployment_id, DeploymentUpdate(**fields, parameters=parameters))
