"""The search for what has made the bad run differ from the good one.

The first trial is the good run once more, in the bad run's environment and with today's inputs.

- If that is bad, the code and the config are cleared. The cause is a package, an input, or nondeterminism.
- If it is good, the second trial is the bad run once more. If that is bad again, the cause is in the config or in
  the code, and a binary search finds the key or the commit.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from prefect_reprise.tasks.bisection.case import Case, Side
from prefect_reprise.tasks.bisection.commits import Version
from prefect_reprise.tasks.bisection.configs import ElementConfigs, changed_values, moved, resolve_in_tree
from prefect_reprise.tasks.bisection.finding import Cause, Finding
from prefect_reprise.tasks.bisection.trials import Candidate, Trial
from prefect_reprise.tasks.environments.description import Environment
from prefect_reprise.tasks.models.verdict import Answer
from prefect_reprise.tasks.verify.changes import environment_changes, input_changes
from rank_runtime.errors import Unverifiable

_PART_OF_TORCH = ("nvidia-", "cuda-", "triton", "pytorch-triton", "torchvision", "torchaudio")
"""These are built for one release of torch, and do not load beside another."""
_PYTHON = "python"


class Search:
    """One bisection. `train` makes, trains and judges a trial, and raises Unverifiable if it cannot be made."""

    def __init__(self, case: Case, train: Callable[[Candidate], Trial]) -> None:
        self._case, self._train, self._commits = case, train, case.commits
        self._good, self._bad = case.good, case.bad
        self._bad_configs = case.configs_of(case.bad)
        # Every trial runs where the bad run did, so that the hardware is the same in all.
        self._good_configs = moved(self._bad_configs, self._bad_configs, case.configs_of(case.good))

    def find_cause(self) -> Finding:
        environment = self._bad.environment
        has_other_software = bool(_software_changes(self._good.environment, environment))
        name = "the good run again" + ", with the bad run's packages" * has_other_software
        good = Candidate(name, self._commits.good, self._good_configs, environment)
        trial = self._required(good)
        if trial.is_bad and has_other_software:
            good = replace(
                good, name="the good run again, with its own packages", environment=self._good.environment
            )
            if not (trial := self._required(good)).is_bad:
                return self._search_packages(good)
        if trial.is_bad:
            return self._why_it_does_not_repeat(self._good, good, trial)
        bad = Candidate("the bad run again", self._commits.bad, self._bad_configs, environment)
        if not (trial := self._required(bad)).is_bad:
            return self._why_it_does_not_repeat(self._bad, bad, trial)
        return self._search_code_and_config(bad)

    def _required(self, candidate: Candidate) -> Trial:
        if (trial := self._train(candidate)).is_bad is None:
            raise Unverifiable(f"No cause can be found without {candidate.name}, but {trial.problem}")
        return trial

    def _is_bad(self, make_candidate: Callable[[], Candidate]) -> bool | None:
        try:
            return self._train(make_candidate()).is_bad
        except Unverifiable as error:
            self._case.folder.say(f"  skipped: {error}")
            return None

    def _why_it_does_not_repeat(self, side: Side, candidate: Candidate, trial: Trial) -> Finding:
        """A run has come out otherwise than it did. Training it once more tells chance from a lasting change."""
        goal, run = self._case.goal, side.record.folder
        again = self._required(replace(candidate, name="the same once more"))
        verdict = goal.compare(trial.record, again.record)
        is_repeatable = verdict.answer is not Answer.DIVERGED
        # Where only a limit is asked about, code that never repeats its bits can still break it every time.
        is_lasting = again.is_bad == trial.is_bad and (is_repeatable or bool(goal.limit))
        inputs = [line for line in input_changes(run, trial.record.folder) if not line.endswith(": added")]
        others = list(dict.fromkeys(environment_changes(run, trial.record.folder)))
        if (old := run.facts.runtime_version) != (new := trial.record.folder.facts.runtime_version):
            others.append(f"Reprise's format: {old} -> {new}")
        if is_lasting and inputs:
            return Finding(
                Cause.INPUTS, f"An input has changed since run {run.facts.run_id}.", changes=inputs + others
            )
        if is_lasting and others:
            return Finding(
                Cause.ENVIRONMENT, "It is a part of the environment that uv cannot rebuild.", changes=others
            )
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
            return replace(good, name=name, environment=mixed)

        def describe(name: str) -> str:
            if name == _PYTHON:
                return f"Python: {old.python} -> {new.python}"
            return f"package {name}: {old.packages.get(name, 'none')} -> {new.packages.get(name, 'none')}"

        suspects = [
            names[index] for index in first_bad(len(names), lambda at: self._is_bad(lambda: candidate(at)))
        ]
        changes = [describe(name) for group in suspects for name in groups[group]]
        package = suspects[0] if len(suspects) == 1 else None
        return Finding(
            Cause.ENVIRONMENT, _one_of(suspects), package=package, suspects=suspects, changes=changes
        )

    def _search_code_and_config(self, bad: Candidate) -> Finding:
        commits = self._commits
        if not commits.files_changed(commits.good, commits.bad):
            return self._search_config(bad, self._good_configs)
        # A config's values come from files, which are code too, and from the command line, which is not.
        with suppress(Unverifiable):
            configs = self._configs_at(commits.bad)
            if changed_values(configs, self._bad_configs):
                mixed = replace(bad, name="the bad run's code, launched as the good run was", configs=configs)
                if self._train(mixed).is_bad is False:
                    return self._search_config(bad, configs)
        if not (versions := commits.between()):
            text = "To find the commit, run this in a clone that has the commits of both runs."
            return Finding(Cause.CODE, text, changes=_files(commits.files_changed(commits.good, commits.bad)))
        return self._search_commits(bad, versions)

    def _search_config(self, bad: Candidate, start: ElementConfigs) -> Finding:
        if not (values := changed_values(start, self._bad_configs)):
            text = "The runs have the same code and config, and yet one has come out good and the other bad, twice."
            return Finding(Cause.NONDETERMINISM, text)
        keys = list(values)

        def candidate(index: int) -> Candidate:
            name = f"{index + 1} of {len(keys)} changes to the config, up to {keys[index]}"
            return replace(bad, name=name, configs=moved(start, start, self._bad_configs, keys[: index + 1]))

        suspects = [
            keys[index] for index in first_bad(len(keys), lambda at: self._is_bad(lambda: candidate(at)))
        ]
        new_inputs = self._bad.inputs.keys() - self._good.inputs.keys()
        names_an_input = any(
            name in values[key].rpartition(" -> ")[2] for name in new_inputs for key in suspects
        )
        changes = [f"config {values[key]}" for key in suspects]
        cause = Cause.INPUTS if names_an_input else Cause.CONFIG
        return Finding(cause, _one_of(suspects), suspects=suspects, changes=changes)

    def _search_commits(self, bad: Candidate, versions: list[Version]) -> Finding:
        def candidate(index: int) -> Candidate:
            version = versions[index]
            return replace(bad, name=version.name, code=version, configs=self._configs_at(version))

        found = first_bad(len(versions), lambda index: self._is_bad(lambda: candidate(index)))
        last_good, suspects = (
            [self._commits.good, *versions][found.start],
            [versions[index] for index in found],
        )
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


def _one_of(suspects: Sequence[str]) -> str:
    if len(suspects) == 1:
        return f"It is {suspects[0]}."
    return f"It is one of these, of which only the last runs: {'; '.join(suspects)}."


def _files(names: list[str]) -> list[str]:
    return [f"code {name}" for name in names]


def first_bad(count: int, is_bad: Callable[[int], bool | None]) -> range:
    """Return the candidates, of 0 to `count` - 1, of which one is the first that is bad.

    What comes before them is known to be good, and the last to be bad. `is_bad` gives None for one that cannot be
    tested, and only then can the result hold more than one.
    """
    good, bad, skipped = -1, count - 1, set[int]()
    while untested := [index for index in range(good + 1, bad) if index not in skipped]:
        index = untested[(len(untested) - 1) // 2]
        match is_bad(index):
            case None:
                skipped.add(index)
            case True:
                bad = index
            case False:
                good = index
    return range(good + 1, bad + 1)
