"""The search for what has made the bad run differ from the good one.

The first trial is the good run once more, in the bad run's environment and with today's inputs.

- If that is bad, the code and the config are cleared. The cause is a package, an input, or nondeterminism.
- If it is good, the second trial is the bad run once more. If that is bad again, the cause is in the config or in
  the code, and a binary search finds the key or the commit.

Where the value of a limit differs between two trainings of the same thing, each step takes several (`search`).
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from prefect_reprise.tasks.bisection.case import Case, Side
from prefect_reprise.tasks.bisection.commits import Version
from prefect_reprise.tasks.bisection.configs import ElementConfigs, changed_values, moved, resolve_in_tree
from prefect_reprise.tasks.bisection.finding import Cause, Finding
from prefect_reprise.tasks.bisection.search import Noise, first_bad
from prefect_reprise.tasks.bisection.trials import Candidate, Trial
from prefect_reprise.tasks.environments.description import Environment
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.verify.changes import environment_changes, input_changes
from rank_runtime.errors import Unverifiable

_PART_OF_TORCH = ("nvidia-", "cuda-", "triton", "pytorch-triton", "torchvision", "torchaudio")
"""These are built for one release of torch, and do not load beside another."""
_PYTHON = "python"
T = TypeVar("T")


class _Noisy(Exception):
    """The limit's value has differed between two trainings of one candidate."""


class _Unconfirmed(Exception):
    """What a search has found is not apart from the noise."""


class Search:
    """One bisection. `train` makes, trains and judges a trial, and raises Unverifiable if it cannot be made."""

    def __init__(self, case: Case, train: Callable[[Candidate], Trial]) -> None:
        self._case, self._train, self._commits = case, train, case.commits
        self._good, self._bad = case.good, case.bad
        self._bad_configs = case.configs_of(case.bad)
        # Every trial runs where the bad run did, so that the hardware is the same in all.
        self._good_configs = moved(self._bad_configs, self._bad_configs, case.configs_of(case.good))
        self._noise: Noise | None = None
        self._num_measured: Counter[str] = Counter()

    def find_cause(self) -> Finding:
        environment = self._bad.environment
        has_other_software = bool(_software_changes(self._good.environment, environment))
        name = "the good run again" + ", with the bad run's packages" * has_other_software
        good = Candidate(name, self._commits.good, self._good_configs, environment)
        as_it_was = replace(
            good, name="the good run again, with its own packages", environment=self._good.environment
        )
        bad = Candidate("the bad run again", self._commits.bad, self._bad_configs, environment)
        candidates = as_it_was if has_other_software else None, good, bad
        try:
            return self._without_noise(*candidates)
        except _Noisy:
            self._case.folder.say(
                f"{self._case.goal.limit} varies by itself, so each step takes several trainings."
            )
        self._noise = noise = Noise()
        with suppress(_Unconfirmed):
            if noise.are_apart(partial(self._measure, good), partial(self._measure, bad)):
                return self._search_code_and_config(good, bad)
            if has_other_software and noise.are_apart(
                partial(self._measure, as_it_was), partial(self._measure, good)
            ):
                return self._search_packages(as_it_was)
            if finding := self._shift_of_all(good, noise):
                return finding
        return Finding(
            Cause.NONDETERMINISM,
            f"{self._case.goal.limit} differs between trainings of the same code, config, inputs and packages, and no "
            "change stands out from that. Seed the code, or set job.deterministic; or else widen the limit.",
        )

    def _without_noise(self, as_it_was: Candidate | None, good: Candidate, bad: Candidate) -> Finding:
        trial = self._required(good)
        if trial.is_bad and as_it_was:
            self._check_repeats(self._good, as_it_was, trial := self._required(good := as_it_was))
            if not trial.is_bad:
                return self._search_packages(good)
        else:
            self._check_repeats(self._good, good, trial)
        if trial.is_bad:
            return self._why_it_does_not_repeat(self._good, good, trial)
        self._check_repeats(self._bad, bad, trial := self._required(bad))
        if not trial.is_bad:
            return self._why_it_does_not_repeat(self._bad, bad, trial)
        return self._search_code_and_config(good, bad)

    def _excess(self, record: Record) -> float | None:
        return self._case.goal.excess(self._good.record, record, self._bad.configs)

    def _check_repeats(self, side: Side, candidate: Candidate, trial: Trial) -> None:
        """Raise `_Noisy` unless the limit's value is the run's own again, or else is the same in a second trial."""
        value = self._excess(trial.record) if self._case.goal.limit else None
        if value is not None and value != self._excess(side.record):
            again = self._required(_once_more(candidate))
            if value != self._excess(again.record):
                raise _Noisy

    def _measure(self, candidate: Candidate) -> float | None:
        """Train the candidate anew. A retry asks in the same order, and so finds the trials that it has had."""
        self._num_measured[candidate.name] += 1
        trial = self._train(
            replace(candidate, name=f"{candidate.name}, sample {self._num_measured[candidate.name]}")
        )
        return None if trial.is_bad is None else self._excess(trial.record)

    def _shift_of_all(self, good: Candidate, noise: Noise) -> Finding | None:
        """The good run may be bad now whatever the code, by far more than the noise."""
        trial = self._required(good)
        finding = self._recorded_change(self._good, trial) if trial.is_bad else None
        recorded = partial(self._excess, self._good.record)
        return finding if finding and noise.are_apart(recorded, partial(self._measure, good)) else None

    def _required(self, candidate: Candidate) -> Trial:
        if (trial := self._train(candidate)).is_bad is None:
            raise Unverifiable(f"No cause can be found without {candidate.name}, but {trial.problem}")
        return trial

    def _skipping(
        self, ask: Callable[[Candidate], T], make: Callable[[int], Candidate], index: int
    ) -> T | None:
        try:
            return ask(make(index))
        except Unverifiable as error:
            self._case.folder.say(f"  skipped: {error}")
            return None

    def _is_bad(self, candidate: Candidate) -> bool | None:
        return (
            self._noise.is_bad(partial(self._measure, candidate))
            if self._noise
            else self._train(candidate).is_bad
        )

    def _first_bad(self, count: int, candidate: Callable[[int], Candidate]) -> range:
        """`candidate(-1)` is the good one."""
        if not self._noise:
            return first_bad(count, partial(self._skipping, self._is_bad, candidate))
        if not (found := self._noise.first_bad(count, partial(self._skipping, self._measure, candidate))):
            raise _Unconfirmed
        return found

    def _recorded_change(self, side: Side, trial: Trial) -> Finding | None:
        run = side.record.folder
        inputs = [line for line in input_changes(run, trial.record.folder) if not line.endswith(": added")]
        others = list(dict.fromkeys(environment_changes(run, trial.record.folder)))
        if (old := run.facts.runtime_version) != (new := trial.record.folder.facts.runtime_version):
            others.append(f"Reprise's format: {old} -> {new}")
        if inputs:
            return Finding(
                Cause.INPUTS, f"An input has changed since run {run.facts.run_id}.", changes=inputs + others
            )
        text = "It is a part of the environment that uv cannot rebuild."
        return Finding(Cause.ENVIRONMENT, text, changes=others) if others else None

    def _why_it_does_not_repeat(self, side: Side, candidate: Candidate, trial: Trial) -> Finding:
        """A run has come out otherwise than it did. Training it once more tells chance from a lasting change."""
        goal, run = self._case.goal, side.record.folder
        again = self._required(_once_more(candidate))
        verdict = goal.compare(trial.record, again.record)
        is_repeatable = bool(goal.limit) or not goal.is_bad(trial.record, again.record, self._bad.configs)
        if is_repeatable and (finding := self._recorded_change(side, trial)):
            return finding
        if not is_repeatable:
            text = f"Two trainings of the same code, config, inputs and packages differ: {verdict.reason}."
            return Finding(
                Cause.NONDETERMINISM, f"{text} `reprise rerun {run.facts.run_id} --locate` finds where."
            )
        text = f"Run {run.facts.run_id} does not come out as it did, though nothing that the records hold has changed."
        hint = goal.compare(side.record, trial.record).likely_cause or (
            "Look for data that job.inputs does not name, for the clock, and for the load on the machine."
        )
        return Finding(Cause.NONDETERMINISM, f"{text} {hint}")

    def _search_packages(self, good: Candidate) -> Finding:
        old, new = self._good.environment, self._bad.environment
        groups = _software_changes(old, new)
        names = list(groups)

        def candidate(index: int) -> Candidate:
            changed = {name for group in names[: index + 1] for name in groups[group]}
            packages = {name: each for name, each in old.packages.items() if name not in changed}
            packages |= {name: each for name, each in new.packages.items() if name in changed}
            mixed = replace(old, python=new.python if _PYTHON in changed else old.python, packages=packages)
            name = (
                f"the good run with {index + 1} of {len(names)} changes to its packages, up to {names[index]}"
            )
            return good if index < 0 else replace(good, name=name, environment=mixed)

        def describe(name: str) -> str:
            if name == _PYTHON:
                return f"Python: {old.python} -> {new.python}"
            return f"package {name}: {old.packages.get(name, 'none')} -> {new.packages.get(name, 'none')}"

        suspects = [names[index] for index in self._first_bad(len(names), candidate)]
        changes = [describe(name) for group in suspects for name in groups[group]]
        package = suspects[0] if len(suspects) == 1 else None
        return Finding(
            Cause.ENVIRONMENT, _one_of(suspects), package=package, suspects=suspects, changes=changes
        )

    def _search_code_and_config(self, good: Candidate, bad: Candidate) -> Finding:
        commits = self._commits
        if not commits.files_changed(commits.good, commits.bad):
            return self._search_config(bad, self._good_configs)
        # A config's values come from files, which are code too, and from the command line, which is not.
        with suppress(Unverifiable):
            configs = self._configs_at(commits.bad)
            if changed_values(configs, self._bad_configs):
                mixed = replace(bad, name="the bad run's code, launched as the good run was", configs=configs)
                if self._is_bad(mixed) is False:
                    return self._search_config(bad, configs)
        if not (versions := commits.between()):
            text = "To find the commit, run this in a clone that has the commits of both runs."
            return Finding(Cause.CODE, text, changes=_files(commits.files_changed(commits.good, commits.bad)))
        return self._search_commits(good, bad, versions)

    def _search_config(self, bad: Candidate, start: ElementConfigs) -> Finding:
        if not (values := changed_values(start, self._bad_configs)):
            text = "The runs have the same code and config, and yet one has come out good and the other bad, twice."
            return Finding(Cause.NONDETERMINISM, text)
        keys = list(values)

        def candidate(index: int) -> Candidate:
            name = f"{index + 1} of {len(keys)} changes to the config" + f", up to {keys[index]}" * (
                index >= 0
            )
            return replace(bad, name=name, configs=moved(start, start, self._bad_configs, keys[: index + 1]))

        suspects = [keys[index] for index in self._first_bad(len(keys), candidate)]
        new_inputs = self._bad.inputs.keys() - self._good.inputs.keys()
        names_an_input = any(
            name in values[key].rpartition(" -> ")[2] for name in new_inputs for key in suspects
        )
        changes = [f"config {values[key]}" for key in suspects]
        cause = Cause.INPUTS if names_an_input else Cause.CONFIG
        return Finding(cause, _one_of(suspects), suspects=suspects, changes=changes)

    def _search_commits(self, good: Candidate, bad: Candidate, versions: list[Version]) -> Finding:
        def candidate(index: int) -> Candidate:
            if index < 0:
                return good
            return replace(
                bad,
                name=versions[index].name,
                code=versions[index],
                configs=self._configs_at(versions[index]),
            )

        found = self._first_bad(len(versions), candidate)
        last_good, suspects = [good.code, *versions][found.start], [versions[index] for index in found]
        # The search finds some bad commit after a good one. If that was undone later, the bad run's fault is newer.
        undone = self._commits.first_to_undo(last_good, suspects[-1], versions[found.stop : -1])
        if undone and self._skipping(self._is_bad, candidate, at := versions.index(undone)) is False:
            return self._search_commits(candidate(at), bad, versions[at + 1 :])
        files, values = self._commits.files_changed(last_good, suspects[-1]), {}
        with suppress(Unverifiable):
            values = changed_values(self._configs_at(last_good), self._configs_at(suspects[-1]))
        is_config = values and all(Path(name).suffix in (".yaml", ".yml") for name in files)
        return Finding(
            Cause.CONFIG if is_config else Cause.CODE,
            _one_of([each.name for each in suspects]),
            commit=suspects[0].commit if len(suspects) == 1 else None,
            suspects=[each.commit or "uncommitted" for each in suspects],
            changes=[*(f"config {line}" for line in values.values()), *_files(files)],
        )

    def _configs_at(self, version: Version) -> ElementConfigs:
        """The good run's config, with what the config files have changed up to that version.

        Only the difference is taken, since resolving the files again also reads today's clock and variables.
        """
        run, elements = self._good.record.folder, self._case.elements
        if not changed_values(self._good_configs, self._bad_configs):
            return self._good_configs
        if not (old := resolve_in_tree(run, self._commits.tree(self._commits.good), elements)):
            return self._good_configs
        if new := resolve_in_tree(run, self._commits.tree(version), elements):
            with suppress(KeyError, TypeError):  # The section of a changed key is not there.
                return moved(self._good_configs, old, new)
        raise Unverifiable(f"The good run's command line gives no config with {version.name}.")


def _software_changes(old: Environment, new: Environment) -> dict[str, list[str]]:
    """Return the names of what differs, in groups that must change together."""
    names = [*([_PYTHON] if old.python != new.python else []), *old.packages_that_differ(new)]
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(
            "torch" if "torch" in names and name.startswith(_PART_OF_TORCH) else name, []
        ).append(name)
    return groups


def _once_more(candidate: Candidate) -> Candidate:
    return replace(candidate, name=f"{candidate.name}, once more")


def _one_of(suspects: Sequence[str]) -> str:
    if len(suspects) == 1:
        return f"It is {suspects[0]}."
    return f"It is one of these, of which only the last runs: {'; '.join(suspects)}."


def _files(names: list[str]) -> list[str]:
    return [f"code {name}" for name in names]
