"""`reprise add`: giving a sweep more elements, which run from the same snapshot."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect_reprise.tasks import control
from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets, save_inline_secrets
from prefect_reprise.tasks.config.multirun import Multirun
from prefect_reprise.tasks.config.references import redact_argument
from prefect_reprise.tasks.config.request import check_shared_keys, request_of
from prefect_reprise.tasks.inputs import changed_inputs
from prefect_reprise.tasks.models.report import report_of
from prefect_reprise.tasks.publish import begin_record, store_of
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.child_configs import ConfigReader, apply_difference
from prefect_reprise.tasks.runs.code import ProjectCode
from prefect_reprise.tasks.runs.launch import check_code_exists
from prefect_reprise.tasks.schedulers.reaper import reap
from rank_runtime.config.elements import REDUCER, Config, Configs, changes_from
from rank_runtime.config.schema import MAX_ELEMENTS
from rank_runtime.config.trees import dotted, merged
from rank_runtime.errors import BadInput
from rank_runtime.fence.owners import Owners
from rank_runtime.outputs.contents import name_in_record
from rank_runtime.outputs.journal import Journal
from rank_runtime.outputs.written import written_by
from rank_runtime.record import space
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.entries import Skip
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.s3.store import StoreError
from rank_runtime.slurm.commands import SlurmError

_Origin = tuple[int, list[str]]


def add_elements(run: RunFolder, overrides: Sequence[str]) -> range:
    """Cross the overrides' values with the run's elements, add those that it lacks, and return their indices."""
    ledger = Ledger(run)
    _check_can_grow(ledger)
    load_inline_secrets(run)
    wanted = _crossed(run, overrides)
    while True:
        before, first = run.additions, max(run.facts.num_elements, run.additions.end)
        known = {_identity(run.configs.of(index)) for index in run.elements}
        new = dict(enumerate((each for key, each in wanted.items() if key not in known), first))
        if not new:
            return range(first, first)
        _check_size(first + len(new))
        changes = {index: list(changes_from(run.config, config)) for index, (config, _) in new.items()}
        check_shared_keys(Configs(run.config, changes))
        _check_code(run, Configs(run.config, changes))
        save_inline_secrets(run, changes)
        _make_room(ledger)
        if before.append(changes, {index: list(origin) for index, (_, origin) in new.items()}):
            break
        run.refresh()
    run.refresh()
    _reopen_record(ledger)
    return range(first, first + len(new))


def _check_can_grow(ledger: Ledger) -> None:
    run, report = ledger.run, report_of(ledger.run)
    facts = run.facts
    obstacles = {
        "it was made from another run": facts.is_fenced or facts.evaluates,
        "it has no snapshot": facts.is_live,
        "an earlier release has launched it": not facts.has_journals,
        "`reprise run` has not composed its config": not request_of(run, Path(facts.live_root)),
        "its job's runs are judged by it": run.accepted_file.exists()
        or (report and report.became_baseline_at),
    }
    for why in (why for why, holds in obstacles.items() if holds):
        raise BadInput(f"Run {facts.run_id} cannot take more elements, since {why}. Start a new run.")
    with suppress(SlurmError):
        reap(ledger)
    if ledger.halt and not ledger.is_cancelled:
        raise BadInput(
            f"Run {facts.run_id} gets no jobs: {ledger.halt.reason} Mend that with `reprise resume` first."
        )
    if not run.is_sweep and not ledger.run_state().is_final:
        raise BadInput(
            f"Run {facts.run_id} was not launched as a sweep, so its files are not kept apart from those of "
            "other elements while it trains. Wait for its end. A run that is launched with -m can grow at any time."
        )
    space.require_space(run)
    if current_job_config(ledger).recovery.check_inputs:
        control.refuse_changed_inputs(facts.run_id, changed_inputs(run))


def _check_size(size: int) -> None:
    if size > MAX_ELEMENTS:
        raise BadInput(f"The sweep would have more than {MAX_ELEMENTS:,} elements, which is the limit.")


def _check_code(run: RunFolder, configs: Configs) -> None:
    request = request_of(run, run.code / run.facts.start_folder)
    assert request is not None
    check_code_exists(configs, ProjectCode(request, run.code.resolve()))


def _crossed(run: RunFolder, overrides: Sequence[str]) -> dict[str, tuple[Config, _Origin]]:
    """Return each config that the overrides make of an element, once, by its identity."""
    request = request_of(run, run.code / run.facts.start_folder)
    assert request is not None
    multirun = Multirun.parse(overrides, (request.project / request.config).parent)
    _check_size(multirun.size)
    with tempfile.TemporaryDirectory() as scratch:
        reader = ConfigReader(Record(run), Path(scratch))
        old = reader.read(run.elements, None, ())

        def changed(elements: Sequence[int], texts: list[str]) -> Iterator[tuple[int, Config]]:
            configs, new = (
                {index: run.configs.of(index) for index in elements},
                reader.read(elements, None, texts),
            )
            assert old and new
            apply_difference(configs, old, new, lambda *_: True)
            yield from configs.items()

        # Elements that differ only in what is overridden give the same ones, so the first stands for them all.
        alike: dict[str, list[int]] = {}
        for index, config in changed(run.elements, multirun.overrides_of(0)):
            alike.setdefault(_identity(config), []).append(index)
        _check_size(len(alike) * multirun.size)
        groups, found = {group[0]: group for group in alike.values()}, dict[str, tuple[Config, _Origin]]()
        for texts in map(multirun.overrides_of, range(multirun.size)):
            for index, config in changed(list(groups), texts):
                launched, earlier = reader.origin_of(index)
                origin = launched, [*earlier, *map(redact_argument, texts)]
                found.setdefault(_identity(config), (_with_common_tags(run, config, groups[index]), origin))
    return found


def _with_common_tags(run: RunFolder, config: Config, group: list[int]) -> Config:
    """A tag that only some of the group have is that of a value which has been replaced."""
    tags = [set(run.configs.of(index)["job"]["tags"]) for index in group]
    stale = tags[0] - set.intersection(*tags)
    return merged(config, {"job": {"tags": [tag for tag in config["job"]["tags"] if tag not in stale]}})


def _identity(config: Config) -> str:
    def plain(value: Any) -> Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value

    leaves = ((key, value) for key, value in dotted(config) if not isinstance(value, dict | list))
    return repr(sorted((key, repr(plain(value))) for key, value in leaves if not key.startswith("job.tags.")))


def _make_room(ledger: Ledger) -> None:
    """Let the run train again, without reviving what was cancelled or putting any file at risk."""
    run = ledger.run
    if not run.is_sweep:
        owners = Owners(run, element := run.elements[0], Journal(run, element))
        for output in written_by(run, element):
            owners.claim(output.name)
    if ledger.is_cancelled:
        for element in (each for each in run.elements if ledger.state(each) is not State.SUCCEEDED):
            ledger.add(Skip(element=element, generation=ledger.generation))
        control.resume(run)
        ledger.refresh()


def _reopen_record(ledger: Ledger) -> None:
    run = ledger.run
    begin_record(run)
    if run.facts.record:
        with suppress(StoreError):  # The upload has left a warning.
            store_of(ledger).delete(f"{run.facts.record}/{name_in_record(run, run.finished_marker(REDUCER))}")
