"""The detection of NaN in losses and weights, which by itself raises no error."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from rank_runtime.capture.tensor_access import dense_values
from rank_runtime.config.elements import element_label
from rank_runtime.config.meanings import LOSS, Meanings, is_loss
from rank_runtime.distributed import cuda
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.notes import add_note
from rank_runtime.record.rows import Row, position
from rank_runtime.tracking.row_writer import NOT_FINITE


class NanDetector:
    """Watches a rank's losses and weights, and adds a warning to the run when they stop being finite."""

    def __init__(self, run: RunFolder, element: int, rank: int, meanings: Meanings) -> None:
        self._meanings, self._were_finite = meanings, set[str]()
        self.problem: str | None = None
        """The description of the first NaN or infinity that was seen."""
        self._run, self._element, self._rank = run, element, rank
        self._not_finite_since: dict[str, int | None] = {}
        """For each loss whose last value was not finite, the step of the loop at which that began."""
        self._warned_topics: set[str] = set()

    def losses_were_finite_before(self, step: int) -> bool:
        """Return False if a loss stopped being finite before `step` and has not recovered.

        Later steps do not count, since they run while the checkpoint of `step` is being written.
        """
        return all(since is None or since >= step for since in list(self._not_finite_since.values()))

    def check_metrics(self, step_keys: Row, values: dict[str, Any]) -> None:
        if not self._not_finite_since and NOT_FINITE.isdisjoint(values.values()):
            self._were_finite.update(values)
            return
        for name, value in values.items():
            if value not in NOT_FINITE:
                self._not_finite_since.pop(name, None)
                self._were_finite.add(name)
            # The best value so far starts at infinity, and that is no fault.
            elif (LOSS in name.lower() or self._meanings.direction(name)) and (
                value == "nan" or name in self._were_finite or is_loss(name)
            ):
                self._not_finite_since.setdefault(name, position(step_keys))
                when = "" if step_keys["step"] is None else f" at step {step_keys['step']}"
                self._report("nan-loss", f"{name} is {value}{when} on rank {self._rank}")

    def check_weights(self, step: int, *, have_nan: bool) -> None:
        if have_nan:
            self._report("nan-weights", f"the weights hold NaN before step {step}")

    def _report(self, topic: str, problem: str) -> None:
        self.problem = self.problem or problem
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            add_note(self._run, f"{topic}-{self._element}", f"{element_label(self._element)}: {problem}.")


def start_nan_check(parameters: Iterable[torch.Tensor]) -> Callable[[], bool]:
    """Start checking the parameters' current values for NaN, without waiting for the GPU.

    The returned function waits, and returns whether there was one.
    """
    parts = (
        dense_values(each) for each in parameters if each.is_floating_point() and each.element_size() > 1
    )
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for part in parts:
        if type(part) is torch.Tensor and part.numel() and not part.is_meta:
            # `amax` propagates NaN, and needs no temporary of the tensor's size, as `isnan` would.
            by_device.setdefault(part.device, []).append(part.amax().isnan())
    flags = [torch.stack(each).any() for each in by_device.values()]
    reads = [cuda.read_later(flag) if flag.is_cuda else flag.item for flag in flags]
    return lambda: any(read() for read in reads)
