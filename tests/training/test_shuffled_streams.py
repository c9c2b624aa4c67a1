"""A shuffled Hugging Face stream goes on with the same rows, after reading a bounded number again."""

import itertools
import pickle

import pytest

from rank_runtime.capture.data.workers import drop_loaded_state
from rank_runtime.hooks import shuffled_streams

pytestmark = pytest.mark.long
LENGTH, BUFFER = 12_000, 30
READ = []


def rows(shards):
    for shard in shards:
        yield from ({"n": each} for each in range(shard, LENGTH, 6))


def counted(batch):
    READ.extend(batch["n"])
    return batch


def new_stream(source, then, folder):
    import datasets

    if source == "generator":
        stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(6))})
        stream = stream.map(counted, batched=True, batch_size=5)
    else:
        for shard in range(6):
            (folder / f"{shard}.csv").write_text("n\n" + "".join(f"{row['n']}\n" for row in rows([shard])))
        stream = datasets.load_dataset(str(folder), split="train", streaming=True, chunksize=10)
        stream = stream.with_format("arrow").map(counted, batched=True, batch_size=5).with_format(None)
    return then(stream.shuffle(seed=1, buffer_size=BUFFER))


@pytest.mark.parametrize("source", ["generator", "table"])
@pytest.mark.parametrize(
    "then",
    [
        lambda stream: stream,
        lambda stream: stream.map(lambda batch: {"n": batch["n"][::-1]}, batched=True, batch_size=7),
        lambda stream: stream.filter(lambda row: row["n"] % 9).take(LENGTH),
    ],
    ids=["alone", "mapped", "filtered"],
)
def test_it_seeks_again_and_again(source, then, tmp_path):
    unbroken = new_stream(source, then, tmp_path)
    expected = [row["n"] for row in unbroken]
    shuffled_streams.install()
    found, state = [], None
    for count in (10, 5000, 3, 2500, 3100, None):
        stream = new_stream(source, then, tmp_path)
        stream.load_state_dict(state)
        READ.clear()
        items = iter(stream)
        found += [row["n"] for row in itertools.islice(items, 1)]
        assert len(READ) < 1000 + 25 * BUFFER  # Some versions draw for 1,000 rows at once.
        drop_loaded_state(stream)
        found += [row["n"] for row in itertools.islice(items, count)]
        state = pickle.loads(pickle.dumps(shuffled_streams.state_of(stream)))

    assert found == expected
    assert stream.state_dict().keys() == unbroken.state_dict().keys()
    assert "reprise" not in repr(stream.state_dict())
