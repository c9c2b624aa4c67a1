"""Both ways of fingerprinting a tensor: the host's hash, and the checksum that is meant for a GPU."""

import math
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rank_runtime.capture.fingerprints import device, host
from rank_runtime.capture.fingerprints.device import checksums_and_norms, column_keys
from rank_runtime.capture.fingerprints.generators import generator_digests
from rank_runtime.capture.fingerprints.host import digest_and_norm
from rank_runtime.capture.fingerprints.tensors import start_fingerprints
from rank_runtime.capture.randomness import preserving_generators, seed_cpu_generators

DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint64, torch.bool),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]
SHAPES = st.one_of(
    st.lists(st.integers(1, 6), max_size=4),
    st.lists(st.sampled_from([1, 2, 3, 2047, 2048, 4096, 8193]), max_size=2).filter(
        lambda shape: math.prod(shape) < 30_000
    ),
)
examples = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    """So that small tensors span several."""
    with (
        patch.object(device, "BLOCK_BYTES", 20_000),
        patch.multiple(host, _COPY_BLOCK_BYTES=20_000, _CACHE_BLOCK_BYTES=6_000),
    ):
        yield


@st.composite
def contents(draw):
    """A dtype, and the bytes of each value along a last axis."""
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(SHAPES)
    # Few distinct bytes make the equal words, zeros and lone sign bits on which weak checksums fail.
    choices = [0, 1] if dtype is torch.bool else draw(st.sampled_from([[0], [0, 128], range(256)]))
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    return dtype, generator.choice(choices, (*shape, dtype.itemsize)).astype(np.uint8)


def laid_out(draw, dtype, data):
    """A tensor of these values, with its axes in any order in memory, gaps between values, and any offset."""
    shape = data.shape[:-1]
    strides, size = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        strides[axis] = size = size * draw(st.sampled_from([1, 1, 2]))
        size *= shape[axis]
    offset = draw(st.integers(0, 3))
    memory = torch.ones((offset + size) * dtype.itemsize, dtype=torch.uint8)
    in_bytes = [*(stride * dtype.itemsize for stride in strides), 1]
    memory.as_strided(data.shape, in_bytes, offset * dtype.itemsize).copy_(torch.from_numpy(data))
    return memory.view(dtype).as_strided(shape, strides, offset)


def digests(tensor):
    return checksums_and_norms([tensor])[0].item(), digest_and_norm(tensor)[0]


def assert_both_differ(draw, dtype, data, changed):
    before, after = (digests(laid_out(draw, dtype, each)) for each in (data, changed))
    assert before[0] != after[0]
    assert before[1] != after[1]


@examples
@given(contents(), st.data())
def test_digests_depend_on_the_values_and_not_on_the_layout_or_other_tensors(content, data):
    dtype, values = content
    one, other = (laid_out(data.draw, dtype, values) for _ in range(2))

    assert digests(one) == digests(other)
    assert checksums_and_norms([torch.ones(5000), one, torch.ones(0)])[0][1] == digests(one)[0]
    header = f"{dtype}{values.shape[:-1]}".encode()
    assert digests(one)[1] == xxhash.xxh3_128_hexdigest(header + values.tobytes())


@examples
@given(contents(), st.data())
def test_flipped_bits_are_caught(content, data):
    dtype, values = content
    changed = values.copy()
    bit = 0 if dtype is torch.bool else data.draw(st.integers(0, 7))
    for place in data.draw(st.sets(st.integers(0, values.size - 1), min_size=1, max_size=4)):
        changed.reshape(-1)[place] ^= 1 << bit

    assert_both_differ(data.draw, dtype, values, changed)


@examples
@given(contents(), st.booleans(), st.data())
def test_swapped_values_and_rows_are_caught(content, swaps_rows, data):
    dtype, values = content
    assume(values.ndim > 1)
    parts = values.reshape((len(values), -1) if swaps_rows else (-1, dtype.itemsize))
    assume(len(parts) > 1)
    first, second = data.draw(st.lists(st.integers(0, len(parts) - 1), min_size=2, max_size=2, unique=True))
    parts[first, -1] = not parts[second, -1]
    swapped = parts.copy()
    swapped[[first, second]] = parts[[second, first]]

    assert_both_differ(data.draw, dtype, values, swapped.reshape(values.shape))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_changes_that_cancel_in_a_plain_sum_are_caught(dtype):
    original = torch.rand(2, 8192 // dtype.itemsize, generator=torch.Generator().manual_seed(0)).to(dtype)
    two_signs, one_column = original.clone(), original.clone()
    two_signs[:, 1] *= -1
    one_column[:, 1] = original[:, 1].flip(0)
    variants = [original, -original, original.flip(0), original.flip(1), two_signs, one_column]

    assert len(set(checksums_and_norms(variants)[0].tolist())) == len(variants)


def test_no_swap_within_a_row_can_escape():
    """Two words differ by less than 2**32, so it is enough that the keys are odd and differ in their low 33 bits."""
    keys = column_keys(torch.device("cpu")).tolist()

    assert all(key % 2 for key in keys)
    assert len({key % 2**33 for key in keys}) == len(keys)


def test_the_checksum_is_the_one_that_stored_runs_have():
    """In Python's own integers, after the description in the module."""

    def scramble(value):
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    words, step = list(range(-2500, 2500)), 0x9E3779B97F4A7C15
    keys = [scramble(step * column % 2**64) | 1 for column in range(1, 2049)]
    rows = [sum(map(int.__mul__, words[start : start + 2048], keys)) for start in (0, 2048, 4096)]
    expected = sum(scramble((row + step * place) % 2**64) for place, row in enumerate(rows, 1))

    assert (checksums_and_norms([torch.tensor(words, dtype=torch.int32)])[0].item() - expected) % 2**64 == 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms(dtype):
    tensor = (torch.arange(3 * 9001) % 7).reshape(3, -1).to(dtype).T
    expected = torch.linalg.vector_norm(tensor.to(torch.complex128)).item()

    assert checksums_and_norms([tensor])[1].item() == pytest.approx(expected, rel=1e-6)
    assert digest_and_norm(tensor)[1] == pytest.approx(expected, rel=1e-6)


def test_the_checksum_never_looks_at_a_value():
    """A meta tensor has none, so any call that would wait for a GPU's answer fails on it."""
    tensors = [
        torch.empty(shape, dtype=dtype, device="meta") for dtype in DTYPES[::3] for shape in [(), (3, 9001)]
    ]

    assert [len(each) for each in checksums_and_norms(tensors)] == [len(tensors)] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_tensors():
    dense, complex_values = torch.tensor([[0.0, 2.0]]), torch.tensor([1 + 2j])
    tensors = {
        "dense": dense,
        "sparse": dense.to_sparse(),
        "quantized": torch.quantize_per_tensor(dense, 0.5, 0, torch.quint8),
        "parameter": torch.nn.Parameter(dense.clone()),
        "flat": dense[0],
        "complex": complex_values,
        "conjugate": complex_values.conj(),
        "empty": torch.empty(0, 3),
        "nan": torch.tensor([math.nan]),
    }
    found = start_fingerprints(tensors)()

    assert found["dense"] == found["sparse"] == found["quantized"] == found["parameter"]
    assert len({each["digest"] for each in found.values()}) == len(tensors) - 3
    assert [found[name]["norm"] for name in ("dense", "empty", "nan")] == [2.0, 0.0, "nan"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_can_still_be_resized(dtype):
    tensor = torch.zeros(4, dtype=dtype)
    start_fingerprints({"grows": tensor})()

    assert len(tensor.resize_(100)) == 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_subclasses_that_wrap_a_tensor_are_not_taken_for_each_other(dtype):
    class Wrapper(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, inner):
            self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            self.inner = inner
            return self

        @classmethod
        def __torch_dispatch__(cls, function, _types, args, kwargs=None):
            result = function(args[0].inner, *args[1:], **kwargs or {})
            return cls(result) if function is torch.ops.aten.detach.default else result

    plain = {str(value): torch.full((300, 300), value, dtype=dtype) for value in (0, 1)}

    found = start_fingerprints({name: Wrapper(each) for name, each in plain.items()})()

    assert [each["digest"] for each in found.values()] == [
        digest_and_norm(each)[0] for each in plain.values()
    ]


def test_the_generators_digests_follow_their_states():
    def draw_and_digest(draw):
        draw()
        return generator_digests(torch.device("cpu"))

    draws = {"python": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(1)}
    with preserving_generators():
        before = first = draw_and_digest(lambda: seed_cpu_generators(1))
        for name, draw in draws.items():
            after = draw_and_digest(draw)
            assert [each for each in after if after[each] != before[each]] == [name]
            before = after
        assert draw_and_digest(lambda: seed_cpu_generators(1)) == first
