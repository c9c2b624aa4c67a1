"""Reading the values that `job.regression.limits` names from two runs, and judging each against its limit."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from prefect_reprise.tasks.models.report import NOT_JUDGED, PASSED, REGRESSED, JudgedValue
from prefect_reprise.tasks.status.values import latest_metrics, meanings_of
from rank_runtime.config.elements import REDUCER, Configs, element_label
from rank_runtime.config.limits import MEASURED, PEAK_MEMORY, Limit
from rank_runtime.config.meanings import Meanings
from rank_runtime.config.schema import job_of
from rank_runtime.record.evaluations import beside, evaluated_rows
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import read_rows, storable_number
from rank_runtime.wording import did_you_mean


@dataclass(frozen=True)
class Judgement:
    """One value of one element, beside the baseline's."""

    name: str
    element: int | None
    """None if no element has the value."""
    limit: Limit
    baseline: float | None
    value: float | None
    verdict: str
    remark: str = ""

    @property
    def severity(self) -> tuple[bool, float]:
        """Sorts the worst last."""
        if self.baseline is None or self.value is None or not math.isfinite(self.value + self.baseline):
            return self.verdict == REGRESSED, math.inf if self.verdict == REGRESSED else -math.inf
        return self.verdict == REGRESSED, self.limit.excess(self.baseline, self.value) / (
            abs(self.baseline) or 1
        )

    def describe(self) -> str:
        """As in `element 0, loss: 0.25 -> 0.5 (+100%), beyond the limit of +2%`."""
        values = " -> ".join(f"{each:.6g}" for each in (self.baseline, self.value) if each is not None)
        remark = (
            self.remark or f"{'within' if self.verdict == PASSED else 'beyond'} the limit of {self.limit}"
        )
        if (
            self.baseline is not None
            and self.value is not None
            and math.isfinite(moved := self.value - self.baseline)
        ):
            is_relative = self.limit.is_relative and self.baseline
            values += f" ({100 * moved / abs(self.baseline):+.3g}%)" if is_relative else f" ({moved:+.3g})"
        place = "" if self.element is None else f"{element_label(self.element)}, "
        return f"{place}{self.name}: {', '.join(filter(None, [values, remark]))}"

    def for_report(self) -> JudgedValue:
        return JudgedValue(
            name=self.name,
            element=self.element,
            baseline=storable_number(self.baseline),
            value=storable_number(self.value),
            limit=str(self.limit),
            verdict=self.verdict,
            text=self.describe(),
        )


@dataclass(frozen=True)
class _Results:
    """What one element has ended with."""

    values: dict[str, float]
    cpus: set[str]
    gpus: set[str]

    def hardware_for(self, name: str, meanings: Meanings) -> set[str]:
        """The models of the hardware that the value depends on."""
        if name == PEAK_MEMORY:
            return self.gpus
        return self.cpus | self.gpus if meanings.is_timing(name) else set()


def judge_limits(
    baseline: RunFolder | None, run: RunFolder, limits_in: Configs | None = None
) -> list[Judgement]:
    """Judge each element of `run`, and its reducer, by its own limits or by those in other configs."""
    configs = limits_in or run.configs
    judgements: list[Judgement] = []
    unseen: dict[str, Limit] = {}
    in_baseline = set(baseline.elements_and_reducer if baseline else ())
    is_swept = any(path[:2] == ("job", "regression") for path in configs.varying_paths())
    limits = job_of(configs.first).regression.parsed_limits
    meanings = meanings_of(*filter(None, [baseline, run])) | Meanings.of(job_of(configs.first), {})
    meanings |= Meanings(timings=MEASURED)
    for element in run.elements_and_reducer:
        if is_swept:
            limits = job_of(configs.of(element)).regression.parsed_limits
        unseen |= limits
        results_of = partial(
            _results_of, element=element, names=limits, needs_ranks=any(map(meanings.is_timing, limits))
        )
        before = results_of(baseline) if baseline and element in in_baseline else None
        judgements += _judge_element(element, limits, before, results_of(run), meanings)
    for judgement in judgements:
        unseen.pop(judgement.name, None)
    return [*judgements, *(_never_seen(run, name, limit) for name, limit in unseen.items())]


def lost_values(baseline: RunFolder, run: RunFolder) -> Iterator[Judgement]:
    """Yield a regression for each metric of an element, or a reducer, that the baseline has and the run lacks."""
    limits = job_of(run.config).regression.parsed_limits
    for element in sorted({*baseline.elements_and_reducer} - {*run.elements_and_reducer}):
        for name, old in _results_of(baseline, element, limits.keys() - set(MEASURED)).values.items():
            if name not in MEASURED:
                yield Judgement(
                    name, element, limits[name], old, None, REGRESSED, "and this run has no such element"
                )


def _judge_element(
    element: int, limits: dict[str, Limit], before: _Results | None, after: _Results, meanings: Meanings
) -> Iterator[Judgement]:
    for name, limit in limits.items():
        old, new = before.values.get(name) if before else None, after.values.get(name)
        if new is None and old is None:
            continue  # It is the reducer's, say.
        if new is None and name in MEASURED:
            verdict, remark = NOT_JUDGED, "not judged, since the last attempt was too short to measure it"
        elif new is None:
            verdict, remark = REGRESSED, "and this run has logged no such number"
        elif not math.isfinite(new):
            verdict, remark = REGRESSED, "which is not finite"
        elif not before or old is None or not math.isfinite(old):
            verdict, remark = NOT_JUDGED, "with no baseline to judge it by"
        elif (was := before.hardware_for(name, meanings)) != (now := after.hardware_for(name, meanings)):
            models = (", ".join(sorted(each)) or "no GPU" for each in (was - now, now - was))
            verdict, remark = NOT_JUDGED, f"not judged, since the hardware differs: {' -> '.join(models)}"
        else:
            verdict, remark = REGRESSED if limit.excess(old, new) > 0 else PASSED, ""
        yield Judgement(name, element, limit, old, new, verdict, remark)


def _never_seen(run: RunFolder, name: str, limit: Limit) -> Judgement:
    """A limit on a misspelt name must not pass for ever."""
    if name in MEASURED:
        return Judgement(
            name, None, limit, None, None, NOT_JUDGED, "not judged, since too few steps were seen"
        )
    logged = {each for element in (run.elements[0], REDUCER) for each in latest_metrics(run, element)}
    remark = f"no element has logged such a number.{did_you_mean(name, {*logged, *MEASURED} - {name})}"
    return Judgement(name, None, limit, None, None, REGRESSED, remark)


def _results_of(
    run: RunFolder, element: int, names: Collection[str], *, needs_ranks: bool = False
) -> _Results:
    """A metric counts with the last value that rank 0 has logged, and a measured value with the ranks' largest."""
    values: dict[str, Any] = {}
    for row in read_rows(run.metrics(element, 0)) if set(names) - set(MEASURED) else ():
        values |= row["values"]
    for row in evaluated_rows(run, element)[
        -1:
    ]:  # If the last has failed, an earlier one cannot stand for it.
        values |= beside(values, row)["values"]
    numbers = {
        name: float(values[name]) for name in names if name not in MEASURED and _is_number(values.get(name))
    }
    paths = run.cluster_env(element, 0).parent.glob("RANK_*.yaml") if needs_ranks else ()
    ranks = [read_yaml(path) for path in paths]
    for name in MEASURED:
        if measured := [value for rank in ranks if (value := rank.get("measured", {}).get(name))]:
            numbers[name] = max(measured)
    cpus, gpus = ({rank["hardware"][kind] for rank in ranks} - {None} for kind in ("cpu", "gpu"))
    return _Results(numbers, cpus, gpus)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or value in ("nan", "inf", "-inf")
