"""The rows that need a GPU with 40 GB or more. `python -m benchmarks.gpu` needs no server, and no Prefect.

With `--rehearse` it runs tiny models on the CPU, which shows only that the benchmark works.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.rows import Row, line
from prefect_reprise.tasks.config.site import num_local_gpus
from rank_runtime.record.files import read_json, to_yaml
from tests.support.without_prefect import carry_out, prepare, prepare_script

SMALL = {"width": 768, "num_layers": 12, "batch_size": 24}
LARGE = {"width": 2048, "num_layers": 24, "batch_size": 6}
_TINY = {"width": 64, "num_layers": 1, "batch_size": 1, "context": 8, "num_tokens": 512}
_WORK = Path(__file__).with_name("work")
_IS_REHEARSAL = "--rehearse" in sys.argv


def _figures(runner: str, model: dict[str, int], num_steps: int, **recovery: int) -> dict[str, Any]:
    job = {"device_type": "cpu" if _IS_REHEARSAL else "cuda", "recovery": recovery}
    arguments = {"model": _TINY if _IS_REHEARSAL else model, "num_steps": num_steps}
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        project = Path(folder)
        shutil.copytree(_WORK, project, dirs_exist_ok=True)
        (project / "config.yaml").write_text(
            to_yaml({"job": job, "runner": {"_target_": runner, **arguments}})
        )
        return carry_out(prepare(project)).result("figures.json")


def _overhead(name: str, model: dict[str, int], num_steps: int) -> Iterator[Row]:
    figures, work = _figures("gpt.Overhead", model, num_steps), f"GPU, {name}, {num_steps:,} steps"
    yield Row(f"{work}: over the bare loop", "%", [100 * (figures["ours_s"] / figures["bare_s"] - 1)])
    yield Row(f"{work}: the bare loop", "s", [figures["bare_s"]])
    yield Row(f"{work}: one fingerprint", "s", [figures["fingerprint_s"]])
    yield Row(f"{work}: more host memory, the final checkpoint included", "GB", [figures["more_bytes"] / 1e9])


def _plain_overhead(name: str, model: dict[str, int], num_steps: int) -> Row:
    def loop_s(adapt: str) -> float:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            shutil.copytree(_WORK, project := Path(folder), dirs_exist_ok=True)
            shutil.copy(project / "plain_gpt.py", project / "train.py")
            arguments = [json.dumps(_TINY if _IS_REHEARSAL else model), str(num_steps)]
            run = carry_out(prepare_script(project, f"script.adapt={adapt}", arguments=arguments))
            return float(read_json(run.folder.work(0) / "figures.json"))

    share = 100 * (loop_s("auto") / loop_s("off") - 1)
    return Row(
        f"GPU, {name}, {num_steps:,} steps of an unedited script: over the script left alone", "%", [share]
    )


def _has_gpu() -> bool:
    if not (has_gpu := _IS_REHEARSAL or num_local_gpus() > 0):
        print("There is no GPU, so its rows are left out.", file=sys.stderr)
    return has_gpu


def gpu(_lab: object = None) -> Iterator[Row]:
    if _has_gpu():
        yield from _overhead("124M parameters", SMALL, 310)
        yield _plain_overhead("124M parameters", SMALL, 310)
        yield from _overhead("1.3B parameters", LARGE, 210)
        figures = _figures("gpt.Checkpoints", LARGE, 321, checkpoint_every_steps=160, keep=1)
        yield Row(
            "GPU, 1.3B parameters: stall for a checkpoint",
            "s",
            figures["ours"],
            "pinned copy",
            figures["peer"],
        )


def gpu_long(_lab: object = None) -> Iterator[Row]:
    if _has_gpu():
        yield from _overhead("124M parameters", SMALL, 10_000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(REPRISE_HOME=home, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        for row in gpu():
            print(f"rehearsed: {row.work}" if _IS_REHEARSAL else line(row), flush=True)
