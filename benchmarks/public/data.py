"""Stand-in data, in the formats that the public scripts read."""

import pickle
import struct
from pathlib import Path

import numpy as np

_RANDOM = np.random.default_rng(0)


def _words(count: int) -> list[str]:
    return ["".join(_RANDOM.choice(list("abcdefgh"), _RANDOM.integers(2, 7))) for _ in range(count)]


def tokens(folder: Path) -> None:
    (folder := folder / "data/stand_in").mkdir()
    for split in ("train", "val"):
        _RANDOM.integers(64, size=5000, dtype=np.uint16).tofile(folder / f"{split}.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 64}))


def names(folder: Path) -> None:
    (folder / "names.txt").write_text("\n".join(_words(400)))


def digits(folder: Path) -> None:
    (folder := folder / "../data/MNIST/raw").mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 96), ("t10k", 32)):
        images = struct.pack(">4i", 2051, count, 28, 28) + _RANDOM.bytes(count * 28 * 28)
        labels = struct.pack(">2i", 2049, count) + _RANDOM.integers(10, size=count, dtype=np.uint8).tobytes()
        (folder / f"{split}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(labels)


def series(folder: Path) -> None:
    hours = np.datetime64("2020-01-01T00") + np.arange(300)
    rows = (f"{hour}:00,{','.join(map(str, _RANDOM.normal(size=3)))}" for hour in hours)
    (folder / "series.csv").write_text("\n".join(["date,a,b,OT", *rows]))


def documents(folder: Path) -> None:
    import pyarrow.parquet

    (folder := folder / "cache/base_data_climbmix").mkdir(parents=True)
    for shard in range(3):
        table = pyarrow.table({"text": [" ".join(_words(8)) for _ in range(600)]})
        pyarrow.parquet.write_table(table, folder / f"shard_{shard:05}.parquet", row_group_size=200)


def molecules(folder: Path) -> None:
    with (folder / "water.xyz").open("w") as file:
        for _ in range(30):
            print(
                f"3\nProperties=species:S:1:pos:R:3:REF_forces:R:3 REF_energy={_RANDOM.normal()}", file=file
            )
            for element, place in zip("OHH", np.eye(3) + 0.1 * _RANDOM.normal(size=(3, 3)), strict=True):
                print(element, *place, *_RANDOM.normal(size=3), file=file)
