"""The proof of a resume: the state is what was saved, and the next steps are those that the earlier attempt made.

The attempt that saves a checkpoint fingerprints its next steps in full, and keeps that beside the checkpoint. Only
those can make a resume exact. Any further steps that are done twice are compared too, by their ordinary rows.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from rank_runtime.capture.state.check import Findings
from rank_runtime.config.elements import element_label
from rank_runtime.config.ignore_patterns import matching_pattern
from rank_runtime.config.meanings import Meanings
from rank_runtime.config.schema import Job
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.loop.failures import Inexact
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.entries import Check, Proof
from rank_runtime.record.files import read_yaml, write_scratch
from rank_runtime.record.notes import add_check, add_note, read_check
from rank_runtime.record.rows import Row, encode_row, position, read_rows

NUM_WITNESSED_STEPS = 2
MAX_COMPARED_STEPS = 1000
_MAX_LISTED = 3
_KINDS = {
    "batch": "the batch",
    "generators": "the generator",
    "tensors": "the tensor",
    "gradients": "the gradient of",
    "values": "the value",
    "state": "the state",
}
_UNROUNDED = ("batch", "generators")
"""These do not depend on the order of sums."""
_MAY_BE_TIMINGS = ("values", "state")
_Key = tuple[int | None, str, str]


class Prover:
    """One rank's part. All ranks call `begin` and `at_boundary`."""

    def __init__(self, attempt: Attempt, rank: int, job: Job) -> None:
        self._attempt, self._rank, self._job = attempt, rank, job
        self._folder = attempt.run.checkpoints(attempt.element)
        # A rerun's purpose is its verdict.
        self._stops = job.recovery.on_inexact == "stop" and not attempt.run.facts.rerun
        self._witnessed: dict[int, list[Row]] = {}
        self._earlier: dict[_Key, deque[Any]] = defaultdict(deque)
        self._expected: list[Row] = []
        self._findings = Findings()
        self._first_step, self._num_compared = 0, 0
        self._is_resume = self._is_pending = self._has_exact_sums = False
        self._proof: Proof | None = None

    def after_save(self, step: int) -> None:
        self._witnessed[step] = []
        with suppress(OSError):
            self._folder.next_steps(step, self._rank).unlink()

    def begin(
        self,
        step: int,
        restored: Findings | None,
        dropped: Iterable[Row],
        *,
        varies: str | None,
        is_announced: bool,
    ) -> None:
        """`restored` is None unless this attempt resumes. `varies` says why sums may differ, if they may."""
        self._first_step, self._has_exact_sums = step, not varies
        for key, value in self._entries(dropped):
            self._earlier[key].append(value)
        if restored is None:
            return
        self._is_resume = self._is_pending = True
        self._findings, self._stops = restored, self._stops and not is_announced
        self._expected = list(read_rows(self._folder.next_steps(step, self._rank)))
        restored.doubts += [f"the weights were not compared, since {varies}"] if varies else []
        attempt = self._attempt
        checks = (read_check(attempt.run, attempt.element, number) for number in range(1, attempt.number))
        if any(each and each.proof == Proof.INEXACT and each.step == step for each in checks):
            restored.doubts.append("an earlier resume from this checkpoint was inexact")

    def at_boundary(
        self,
        step: int,
        fingerprint: Callable[[], Row],
        flush: Callable[[], None],
        exchange: Exchange,
        *,
        is_last: bool,
    ) -> None:
        """Note the step that has just ended, if it follows a checkpoint. It raises `Inexact` if the run must stop."""
        is_due = self._is_pending and step > self._first_step
        if self._witnessed or is_due:
            row = fingerprint()
            with suppress(OSError):
                flush()
                self._witness(row)
            if is_due:
                self._num_compared += 1
                expected = dict(self._entries([self._expected.pop(0)]))
                found = dict(self._entries([row]))
                for key in (
                    key for key in expected | found if repr(expected.get(key)) != repr(found.get(key))
                ):
                    self._add_difference(*key)
        if self._is_pending:
            self._agree(exchange, is_last=is_last)
        elif self._is_resume and (self._findings.differences or self._findings.doubts):
            self._conclude(self._findings, is_speaker=True)

    def _witness(self, row: Row) -> None:
        for step, rows in list(self._witnessed.items()):
            rows.append(row)
            if len(rows) == NUM_WITNESSED_STEPS:
                del self._witnessed[step]
            write_scratch(self._folder.next_steps(step, self._rank), b"".join(map(encode_row, rows)).decode())

    def compare(self, rows: list[Row]) -> None:
        """Compare rows with those that they replace. The thread that flushes them calls it."""
        for key, value in self._entries(rows) if self._earlier else ():
            if (earlier := self._earlier.get(key)) and repr(earlier.popleft()) != repr(value):
                self._add_difference(*key)
            if not earlier:
                self._earlier.pop(key, None)

    def _add_difference(self, step: int | None, kind: str, name: str) -> None:
        what = f"{_KINDS[kind]} {name}".strip()
        text = f"step {step} was done again, and {what} came out otherwise on rank {self._rank}"
        if kind in _MAY_BE_TIMINGS:
            text += " (if it measures the machine, declare it a timing in job.metrics)"
        found = self._findings.doubts if kind in _MAY_BE_TIMINGS else self._findings.differences
        if self._is_resume and not any(each.startswith("step ") for each in found):
            found.append(text)
        if kind in _MAY_BE_TIMINGS:
            self._warn("repeated", f"{text}.")
        elif not self._is_resume:
            self._warn("untracked", f"{text}: something is not seeded, or has outlived the crash.")

    def _agree(self, exchange: Exchange, *, is_last: bool) -> None:
        own = self._findings
        everyone = exchange.gather(
            [own.differences[:_MAX_LISTED], own.doubts[:_MAX_LISTED], len(self._expected)]
        )
        differences, doubts = (
            [*dict.fromkeys(text for each in everyone for text in each[at])] for at in (0, 1)
        )
        if min(each[2] for each in everyone) and not differences and not is_last:
            return
        if not (self._num_compared or is_last or differences):
            doubts.append("the attempt that saved the checkpoint has left no step to compare with")
        self._is_pending = False
        self._conclude(Findings(differences, doubts), is_speaker=exchange.rank == 0)

    def _conclude(self, found: Findings, *, is_speaker: bool) -> None:
        self._findings = Findings()
        proof = Proof.INEXACT if found.differences else Proof.UNPROVEN if found.doubts else Proof.EXACT
        if self._proof in (proof, Proof.INEXACT):
            return
        self._proof, attempt = proof, self._attempt
        steps = {0: "no step was left", 1: "so is the next step"}.get(
            self._num_compared, "so are the next steps"
        )
        detail = "; ".join([*found.differences, *found.doubts][:_MAX_LISTED])
        detail = detail or f"the state is as it was saved, and {steps}"
        if is_speaker:
            check = Check(
                element=attempt.element,
                attempt=attempt.number,
                proof=proof,
                detail=detail,
                step=self._first_step,
            )
            add_check(attempt.run, check)
        if proof is Proof.INEXACT:
            text = f"the resume at step {self._first_step} is inexact: {detail}."
            if self._stops:
                raise Inexact(
                    f"{text} The checkpoint is intact. Some state is not tracked, or the training is not repeatable. "
                    f"To go on all the same: reprise resume {attempt.run.facts.run_id} job.recovery.on_inexact=continue"
                )
            self._warn("untracked", text)

    def _warn(self, topic: str, text: str) -> None:
        element = self._attempt.element
        add_note(self._attempt.run, f"{topic}-{element}", f"{element_label(element)}: {text}")

    def _entries(self, rows: Iterable[Row]) -> Iterator[tuple[_Key, Any]]:
        for row in rows:
            for kind in _KINDS if self._has_exact_sums else _UNROUNDED:
                for name, value in row.get(kind, {}).items():
                    if self._is_compared(kind, name):
                        yield (
                            (position(row), kind, name),
                            value["digest"] if isinstance(value, dict) else value,
                        )

    def _is_compared(self, kind: str, name: str) -> bool:
        if kind == "generators":
            return not matching_pattern(self._job.verify.ignore, f"generators/{name}")
        is_ignored = matching_pattern(self._job.verify.ignore, name, is_weight=kind not in _MAY_BE_TIMINGS)
        return not is_ignored and not (kind in _MAY_BE_TIMINGS and self._meanings.ends_in_timing(name))

    @cached_property
    def _meanings(self) -> Meanings:
        return Meanings.of(
            self._job, read_yaml(self._attempt.run.cluster_env(self._attempt.element, self._rank))
        )
