"""Reading torch's flight recorder, a ring buffer in which NCCL and gloo note each collective of this rank."""

import json
import os
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rank_runtime.distributed.exchange import OWN_GROUP
from rank_runtime.record.collectives import GroupPosition
from rank_runtime.record.files import write_json

# Torch's tutorial names these, but they are not its public API. Without them, a stall is told by heartbeats alone.
_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")
_POLL_EVERY_S = 0.5


def report_after_stack_dump(stack_descriptor: int, path: Path) -> None:
    """Start a thread that writes this rank's positions once the slot has made it dump its stacks.

    A signal handler could not do it, since the main thread of a rank that waits in a collective runs none.
    """

    def wait_and_write() -> None:
        with suppress(OSError, RuntimeError, ValueError, KeyError):
            while not os.lseek(stack_descriptor, 0, os.SEEK_CUR):  # This asks nothing of the file system.
                time.sleep(_POLL_EVERY_S)
            write_json(path, {name: asdict(position) for name, position in _positions().items()})

    threading.Thread(target=wait_and_write, name="reprise-flight-recorder", daemon=True).start()


def _positions() -> dict[str, GroupPosition]:
    positions: dict[str, GroupPosition] = {}
    for dump in filter(None, (getattr(torch._C._distributed_c10d, name, None) for name in _DUMPS)):
        record = json.loads(dump())
        for entry in record.get("entries", []):
            name, description = entry["process_group"]
            if description != OWN_GROUP and not entry["is_p2p"]:
                before = positions.get(name) or GroupPosition(_members(record, name), 0)
                positions[name] = _after(entry, before)
    return positions


def _members(record: dict[str, Any], name: str) -> list[int]:
    listed = json.loads(record.get("pg_config", {}).get(name, {}).get("ranks", "[]"))
    is_default = dist.group.WORLD is not None and name == dist.group.WORLD.group_name
    return list(range(dist.get_world_size())) if is_default else list(listed)


def _after(entry: dict[str, Any], position: GroupPosition) -> GroupPosition:
    position = replace(position, last_entered=entry["collective_seq_id"])
    if position.first_unfinished or entry["retired"] or entry["state"] == "completed":
        return position
    operation = f"{entry['profiling_name']} {entry['input_sizes']}"[:100]
    return replace(position, first_unfinished=position.last_entered, operation=operation)
