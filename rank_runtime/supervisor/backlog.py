"""Finding work by the names in the ledger. If each supervisor read every entry, a large run would drown in it."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby

from rank_runtime.record.entries import Allocation, Claim
from rank_runtime.record.ledger import DONE, FAILED, PartialLedger, State, shard_of


@dataclass(frozen=True)
class _ShardListing:
    unclaimed: list[int]
    running: list[int]
    stopped: list[int]
    """Begun, and neither running nor known to be over."""


class Backlog:
    def __init__(self, ledger: PartialLedger, allocation: Allocation, elements: Sequence[int]) -> None:
        self._ledger, self._allocation = ledger, allocation
        self._shards = {
            shard: list(members)
            for shard, members in groupby(sorted(elements), lambda each: shard_of(Claim, each))
        }

    def _list_shard(self, shard: str) -> _ShardListing:
        counts: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        with suppress(FileNotFoundError):
            for kind, element, *rest in (
                name.split(".") for name in os.listdir(self._ledger.run.ledger / shard)
            ):
                is_outdated = kind == FAILED and int(rest[0]) < self._ledger.generation
                if kind and not is_outdated:  # A draft has no kind.
                    counts[kind][int(element)] += 1
        claims, outcomes = counts["claim"], counts["outcome"]
        remaining = self._shards[shard] = [each for each in self._shards[shard] if each not in counts[DONE]]
        return _ShardListing(
            unclaimed=[each for each in remaining if not claims[each]],
            running=[each for each in remaining if claims[each] > outcomes[each]],
            stopped=[
                each
                for each in remaining
                if 0 < claims[each] <= outcomes[each] and each not in counts[FAILED]
            ],
        )

    def _list_open_shards(self) -> Iterator[_ShardListing]:
        return (self._list_shard(shard) for shard, remaining in self._shards.items() if remaining)

    def running(self) -> Iterator[int]:
        return (element for listing in self._list_open_shards() for element in listing.running)

    def may_be_over(self) -> bool:
        """False as soon as a listing shows an element that is running or still to come."""
        is_cancelled = self._ledger.is_cancelled
        listings = (self._list_shard(shard) for shard in reversed(self._shards))
        return not any(listing.running or (listing.unclaimed and not is_cancelled) for listing in listings)

    def pending(self) -> Iterator[int]:
        """Those that were begun come first. The ledger is looking at each when it is yielded."""
        has_found_any = True
        while has_found_any:
            has_found_any = False
            stopped = (element for listing in self._list_open_shards() for element in listing.stopped)
            for element in chain(stopped, *map(self._unclaimed_in, self._shards)):
                if (state := self._ledger.load_element(element)) is State.CANCELLED:
                    return
                if state is State.PENDING:
                    has_found_any = True
                    yield element

    def _unclaimed_in(self, shard: str) -> Iterator[int]:
        tried: set[int] = set()
        offset = 0
        while self._shards[shard] and (
            remaining := [each for each in self._list_shard(shard).unclaimed if each not in tried]
        ):
            tried.add(element := remaining[offset % len(remaining)])
            yield element
            # Supervisors that have run into each other part, or they would again at the next element.
            claim = self._ledger.last_claim(element)
            offset = 0 if claim and claim.allocation == self._allocation.number else self._allocation.lane
