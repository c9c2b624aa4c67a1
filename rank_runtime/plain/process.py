"""What an iteration sets up in the process and takes down at its end, which a resume skips for the first."""

import logging
import os
import sys
from contextlib import suppress
from typing import Any

from rank_runtime.capture.checkpoints.tracked import Places


def process_state(places: Places) -> dict[str, Any]:
    return {"folder": places.portable(os.getcwd()), "handlers": _handlers(), "is_open": _is_open()}


def _loggers() -> list[logging.Logger]:
    others = logging.root.manager.loggerDict.values()
    return [each for each in (logging.root, *others) if isinstance(each, logging.Logger) and each.handlers]


def _label(logger: logging.Logger, handler: logging.Handler) -> str:
    return f"{logger.name} {type(handler).__name__} {os.path.basename(getattr(handler, 'baseFilename', ''))}"


def _handlers() -> list[str]:
    return [_label(logger, handler) for logger in _loggers() for handler in logger.handlers]


def _is_open() -> dict[str, bool]:
    streams = {name: getattr(sys, name) is not getattr(sys, f"__{name}__") for name in ("stdout", "stderr")}
    return streams | {"wandb": getattr(sys.modules.get("wandb"), "run", None) is not None}


def take_down(saved: dict[str, Any], places: Places) -> None:
    """Take down what is there now, and was not when `saved` was noted."""
    handlers, were_open = saved["handlers"], saved["is_open"]
    with suppress(OSError):
        os.chdir(places.localized(saved["folder"]))
    for logger in _loggers():
        # One that is named by the time has another name in each attempt.
        num_extra = len(logger.handlers) - sum(each.startswith(f"{logger.name} ") for each in handlers)
        unknown = [each for each in logger.handlers if _label(logger, each) not in handlers]
        for handler in unknown[::-1][: max(0, num_extra)]:
            logger.removeHandler(handler)
    for name in (name for name, is_open in _is_open().items() if is_open and not were_open[name]):
        if name == "wandb":
            sys.modules["wandb"].finish()
        else:
            setattr(sys, name, getattr(sys, f"__{name}__"))
