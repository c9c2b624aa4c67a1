"""The numbers of a plain script's step: its loss, and what it sends to its own loggers."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from rank_runtime.tracking.row_writer import checked_metric


class Metrics:
    """`loss` is the sum of those on which `backward` was called before an optimizer's step. A second is `loss2`."""

    def __init__(self) -> None:
        self._losses: list[Any] = [None]
        self._values: dict[str, Any] = {}
        self._scaled: tuple[int, torch.Tensor] | None = None

    def note_scaling(self, loss: Any, scaled: Any) -> None:
        self._scaled = (id(scaled), loss.detach()) if isinstance(loss, torch.Tensor) else None

    def add_loss(self, loss: Any) -> None:
        scaled, self._scaled = self._scaled, None
        if isinstance(loss, torch.Tensor) and loss.numel() == 1 and not loss.is_complex():
            value = checked_metric("loss", scaled[1] if scaled and scaled[0] == id(loss) else loss)
            value = value.float() if isinstance(value, torch.Tensor) else float(value)
            self._losses[-1] = value if self._losses[-1] is None else self._losses[-1] + value

    def drop_loss(self) -> None:
        self._losses[-1] = None

    def after_optimizer_step(self) -> None:
        if self._losses[-1] is not None and len(self._losses) < 8:
            self._losses.append(None)

    def add(self, values: Mapping[Any, Any], prefix: str = "") -> None:
        """Scripts also log images and tables, which are passed over."""
        for name, value in values.items():
            if isinstance(value, Mapping):
                self.add(value, f"{prefix}{name}/")
            elif value is not None and not isinstance(value, str):
                with suppress(TypeError):
                    self._values[f"{prefix}{name}"] = checked_metric(name, value)

    def take(self, *, with_losses: bool = True) -> dict[str, Any]:
        losses = {
            f"loss{index + 1 if index else ''}": each
            for index, each in enumerate(self._losses)
            if each is not None and with_losses
        }
        values, self._values, self._losses = self._values, {}, [None]
        return losses | values
