"""A checksum in plain torch, for tensors that should not travel to the host to be hashed.

The bytes are read as 32-bit words, 2,048 to a row. Each word is multiplied by the odd 64-bit key of its column,
and the row is summed. Each row's sum is scrambled together with its position, and those are summed in turn.
All of it wraps around in integers, so the order of summation, and with it the device, makes no difference.

A change within one word always shows, and so does a swap of two words in a row. Any other change escapes with
a chance of at most about 2**-32. Stored digests depend on every constant in this file.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch

from rank_runtime.capture.tensor_access import blocks, norm_of

ROW_WORDS = 2048
BLOCK_BYTES = 32 << 20
_WORD_BYTES = 4
# SplitMix64's constants, as signed numbers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def checksums_and_norms(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a checksum and a norm for each tensor, without waiting for the device.

    All the tensors must be on one device, and the results stay on it.
    """
    keys = column_keys(tensors[0].device)
    row_sums, num_rows, norms = [], [], []
    for tensor in tensors:
        own_sums: list[torch.Tensor] = []
        own_norms = []
        for block in blocks(tensor, BLOCK_BYTES):
            own_sums += _row_sums(_words(block), keys)
            own_norms.append(norm_of(block))
        row_sums += own_sums
        num_rows.append(sum(map(len, own_sums)))
        norms.append(own_norms[0] if len(own_norms) == 1 else norm_of(torch.stack(own_norms)))
    # Launching a kernel costs more than most tensors' rows do, so the rest is done for all tensors at once.
    positions = _counter(max(num_rows), keys.device)
    totals = _scramble(torch.cat(row_sums) + torch.cat([positions[:count] for count in num_rows])).cumsum(0)
    at_ends = torch.stack([totals[end - 1] for end in accumulate(num_rows)])
    return at_ends.diff(prepend=at_ends.new_zeros(1)), torch.stack(norms)


def column_keys(device: torch.device) -> torch.Tensor:
    """Return the key of each column. They are computed on the device, since a copy from the host would wait."""
    return _scramble(_counter(ROW_WORDS, device)) | 1


def _counter(length: int, device: torch.device) -> torch.Tensor:
    return torch.arange(1, length + 1, device=device) * _INCREMENT


def _scramble(values: torch.Tensor) -> torch.Tensor:
    """Apply SplitMix64's mixing function, which maps different numbers to different, unrelated ones."""
    values = _fold(values, 30) * _MULTIPLIERS[0]
    values = _fold(values, 27) * _MULTIPLIERS[1]
    return _fold(values, 31)


def _fold(values: torch.Tensor, shift: int) -> torch.Tensor:
    # The mask removes the copies of the sign that a signed shift brings in.
    return values ^ ((values >> shift) & ((1 << (64 - shift)) - 1))


def _words(block: torch.Tensor) -> torch.Tensor:
    data = block.view(torch.uint8)
    if len(data) % _WORD_BYTES or data.storage_offset() % _WORD_BYTES:
        data = torch.cat([data, data.new_zeros(-len(data) % _WORD_BYTES)])
    return data.view(torch.int32)


def _row_sums(words: torch.Tensor, keys: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the keyed sums of a block's rows. There is at least one row, and the last may be short."""
    num_left = len(words) % ROW_WORDS
    if num_whole := len(words) - num_left:
        yield (words[:num_whole].view(-1, ROW_WORDS) * keys).sum(1)
    if num_left or not num_whole:
        yield (words[num_whole:] * keys[:num_left]).sum(0, keepdim=True)
