import io
from collections import Counter

import numpy as np
import pytest
import torch

from rank_runtime.errors import BadInput
from rank_runtime.record.rows import read_rows
from rank_runtime.tracking.metrics import frozen_metric
from rank_runtime.tracking.row_writer import RowWriter
from rank_runtime.training.checkpoints.staging import Stage
from rank_runtime.training.checkpoints.tracked import Tracked
from rank_runtime.training.checkpoints.trees import from_storable, map_leaves
from rank_runtime.training.process_group import device_index

CPU = torch.device("cpu")


def test_staged_state_loads_without_pickle_and_does_not_follow_the_original():
    live = {"weight": torch.ones(2), "array": np.arange(3), "best": np.float64(0.5), "drops": Counter({3: 1})}
    staged = Stage(CPU).copy(live).state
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
        Tracked(CPU).add_values({"best": [object()]})
    with pytest.raises(TypeError, match=r"For plain values use rt\.state"):
        Tracked(CPU).add({"epoch": 3})


def test_steps_that_are_run_again_stand_once(tmp_path):
    path = tmp_path / "rows"
    path.write_text('{"step":null}\n{"step":0}\n{"step":1}\n{"step":2}\n{"ste')
    writer = RowWriter(path)
    writer.add({"step": None, "again": True})
    writer.flush()
    writer.begin_at(1)
    writer.add({"step": 1, "again": True})
    writer.close()

    assert list(read_rows(path)) == [{"step": 0}, {"step": None, "again": True}, {"step": 1, "again": True}]


def test_only_single_values_are_metrics():
    assert frozen_metric("n", np.int64(3)) == 3
    with pytest.raises(TypeError, match=r"rt\.log\(loss=.*shape \(2,\)"):
        frozen_metric("loss", torch.ones(2))


def test_a_rank_finds_its_gpu_whether_it_sees_all_or_one():
    assert [device_index(3, 8), device_index(3, 1)] == [3, 0]
    for num_visible in (0, 2):
        with pytest.raises(BadInput):
            device_index(3, num_visible)
