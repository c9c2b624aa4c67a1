"""Keeping a checkpoint for its evaluation, and making a plain state dict of it there."""

import shutil
import time
from pathlib import Path

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from rank_runtime.capture.checkpoints.files import Reader
from rank_runtime.capture.state import sharding
from rank_runtime.capture.tensor_access import is_sharded
from rank_runtime.config.script import Evaluator
from rank_runtime.record import evaluations
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.files import is_listed, link_or_copy, read_json, write_json
from rank_runtime.record.notes import add_note

_KEYS = "keys.json"
Keys = dict[str, list[str]]
"""The tracked object, and the key in its state, of each entry of the plain state dict."""


class EvaluationQueue:
    """The training's side. A checkpoint's files get a second name, so nothing is copied and retention is no danger."""

    def __init__(self, attempt: Attempt) -> None:
        self._run, self._element = attempt.run, attempt.element
        self._evaluator = Evaluator.model_validate(self._run.config_of(self._element)["evaluator"])
        self._keys: Keys = {}

    def is_due(self, step: int) -> bool:
        return step % self._evaluator.every_steps == 0

    def look_at(self, modules: dict[str, torch.nn.Module]) -> None:
        """Call it in the training's thread, as the state is captured."""
        wanted = self._evaluator.weights or ("model" if "model" in modules else None)
        chosen = {name: each for name, each in modules.items() if wanted in (None, name)}
        if any(
            sharding.is_split(one) and not is_sharded(one)
            for each in chosen.values()
            for one in each.parameters()
        ):
            add_note(
                self._run,
                "evaluator",
                "Nothing is evaluated: FSDP's first version and ZeRO-3 save no whole weights.",
            )
        elif not chosen:
            names = ", ".join(modules) or "no module"
            add_note(
                self._run,
                "evaluator",
                f"Nothing is evaluated: evaluator.weights is {wanted}, and the run has {names}.",
            )
        elif not self._keys:
            self._keys = {
                f"{name}." * (len(chosen) > 1) + plain: [name, key]
                for name, each in chosen.items()
                for plain, key in _plain_keys(each).items()
            }

    def add(self, checkpoint: Path, step: int) -> None:
        """Call it before the commit, after which a resume would not come by this step again."""
        assert self._run.evaluations is not None
        if not self._keys or evaluations.is_enqueued(self._run, self._element, step):
            return
        shutil.rmtree(kept := self._run.evaluations.weights(self._element, step), ignore_errors=True)
        try:
            kept.mkdir(parents=True)
            for path in checkpoint.iterdir():
                link_or_copy(path, kept / path.name)
            write_json(kept / _KEYS, self._keys)
            evaluations.enqueue(self._run, self._element, step)
        except OSError as error:
            add_note(
                self._run, f"unevaluated-{self._element}-{step}", f"Step {step} is not evaluated: {error}"
            )


def _plain_keys(module: torch.nn.Module) -> dict[str, str]:
    """Return the saved key of each entry, by the key that it has without DDP, DeepSpeed and `torch.compile`."""
    if sharding.is_engine(module):  # Its checkpoint has a tied weight only once.
        saved = {id(each): key for key, each in [*module.named_parameters(), *module.named_buffers()]}
        state = module.get_submodule("module").state_dict(keep_vars=True)
        return {key: saved[id(each)] for key, each in state.items() if id(each) in saved}
    inner = [
        (f"{path}." * bool(path), "_orig_mod." if "_orig_mod" in each._modules else "module.")
        for path, each in module.named_modules(remove_duplicate=False)
        if isinstance(each, DistributedDataParallel | DataParallel) or "_orig_mod" in each._modules
    ]

    def plain(key: str) -> str:
        for prefix, part in reversed(inner):
            key = prefix + key.removeprefix(prefix + part) if key.startswith(prefix + part) else key
        return key

    return {plain(key): key for key in module.state_dict()}


def make_weights(attempt: Attempt, rank: int) -> None:
    """The evaluation's side. Rank 0 writes the file, and the others wait for it."""
    folder = attempt.run.weights(*evaluations.subject_of(attempt.run, attempt.element))
    while not is_listed(path := folder / evaluations.WEIGHTS):
        if rank:
            time.sleep(0.2)
            continue
        keys: Keys = read_json(folder / _KEYS)
        state = Reader(folder).whole({name for name, _ in keys.values()})
        torch.save(
            {plain: state[name][key] for plain, (name, key) in keys.items()}, draft := folder / "draft"
        )
        draft.rename(path)
