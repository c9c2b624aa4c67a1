"""Parts of a rank that can be tested in this process: tracked state, rows, metrics and devices."""

import io
import os
import socket
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from rank_runtime.capture.checkpoints.memory import HostBuffers
from rank_runtime.capture.checkpoints.staging import RankPart
from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.capture.trees import from_storable, map_leaves
from rank_runtime.distributed import process_group
from rank_runtime.distributed.process_group import device_index
from rank_runtime.errors import BadInput
from rank_runtime.record.rows import encode_row, read_rows
from rank_runtime.tracking.row_writer import RowWriter, checked_metric

CPU = torch.device("cpu")


def test_staged_state_loads_without_pickle_and_does_not_follow_the_original():
    live = {"weight": torch.ones(2), "array": np.arange(3), "best": np.float64(0.5), "drops": Counter({3: 1})}
    staged = RankPart(live).stage(HostBuffers())
    live["weight"] += 1
    live["array"] += 1
    file = io.BytesIO()
    torch.save(staged, file)
    loaded = map_leaves(from_storable, torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    assert loaded["weight"].tolist() == [1, 1]
    assert loaded["array"].tolist() == [0, 1, 2]
    assert [type(loaded[name]) for name in ("best", "drops")] == [np.float64, Counter]


def test_state_that_would_need_pickle_is_refused_at_once():
    with pytest.raises(TypeError, match="best/0 is a object"):
        TrackedState(CPU).add_values({"best": [object()]})
    with pytest.raises(TypeError, match=r"For plain values use rt\.state"):
        TrackedState(CPU).add({"epoch": 3})


def test_steps_that_are_run_again_stand_once(tmp_path):
    def baseline(attempt):
        return {"step": 0, "attempt": attempt, "values": {"baseline": 1}}

    own, by_epoch = {"step": 7, "attempt": 0, "values": {"x": 1}}, {"step": 0, "loop_step": 2}
    earlier = [{"step": None}, baseline(0), own, {"step": 0}, {"step": 1}, {"step": 2}, by_epoch]
    path = tmp_path / "rows"
    path.write_bytes(b"".join(map(encode_row, earlier)) + b'{"ste')
    writer = RowWriter(path)
    writer.add(baseline(1))
    writer.flush()
    writer.loop_begins_at(2)
    writer.add({"step": 2, "again": True})
    writer.close()

    assert list(read_rows(path)) == [own, {"step": 0}, {"step": 1}, baseline(1), {"step": 2, "again": True}]


def test_a_defaultdict_comes_back_as_one():
    def tracked():
        tracked = TrackedState(CPU)
        return tracked, tracked.add_values({"seen": {"by_name": defaultdict(lambda: defaultdict(int))}})

    (first, before), (second, after) = tracked(), tracked()
    before.seen["by_name"]["a"]["x"] += 1
    second.restore(map_leaves(from_storable, RankPart(first.capture()).stage(HostBuffers())))
    after.seen["by_name"]["a"]["y"] += 1

    assert after.seen["by_name"] == {"a": {"x": 1, "y": 1}}


@pytest.mark.parametrize(
    ("own_address", "interface"), [("127.0.1.1", "far"), (None, "far"), ("192.0.2.7", None)]
)
def test_gloo_is_told_its_interface_where_the_hosts_name_is_of_no_use(monkeypatch, own_address, interface):
    def resolve(_name):
        if own_address is None:
            raise socket.gaierror
        return own_address

    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "rank-0"})
    monkeypatch.setattr(socket, "gethostbyname", resolve)
    monkeypatch.setattr(process_group, "address_facing", lambda _hosts: "192.0.2.7")
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"far": [SimpleNamespace(address="192.0.2.7")]})
    process_group.choose_gloo_interface()

    assert os.environ.get("GLOO_SOCKET_IFNAME") == interface


def test_only_single_values_are_metrics():
    assert checked_metric("n", np.int64(3)) == 3
    with pytest.raises(TypeError, match=r"rt\.log\(loss=.*shape \(2,\)"):
        checked_metric("loss", torch.ones(2))


def test_a_rank_finds_its_gpu_whether_it_sees_all_or_one():
    assert [device_index(3, 8), device_index(3, 1)] == [3, 0]
    for num_visible in (0, 2):
        with pytest.raises(BadInput):
            device_index(3, num_visible)
