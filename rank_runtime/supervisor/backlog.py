"""Finding the elements that a supervisor can claim.

It goes by the file names in the ledger. In a large run, it would be too slow for each supervisor to read
every entry.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

from rank_runtime.config.elements import REDUCER, Stage
from rank_runtime.record.entries import Allocation, Claim
from rank_runtime.record.files import names_in
from rank_runtime.record.ledger import DONE, FAILED, PartialLedger, State, shard_of


@dataclass(frozen=True)
class _ShardListing:
    """The unfinished elements of one ledger shard, grouped by what the file names say about them."""

    unclaimed: list[int]
    running: list[int]
    stopped: list[int]
    """These have had an attempt, are not running, and are not marked as done or failed."""


class Backlog:
    """The unfinished elements among those that one allocation may run."""

    def __init__(self, ledger: PartialLedger, allocation: Allocation, elements: Sequence[int]) -> None:
        self._ledger, self._allocation = ledger, allocation
        self._shards: dict[str, list[int]] = defaultdict(list)
        self._end = max(elements, default=-1) + 1
        self._extend(sorted(elements))

    def _extend(self, elements: Iterable[int]) -> None:
        for shard, members in groupby(elements, lambda each: shard_of(Claim, each)):
            self._shards[shard] += members

    def _take_additions(self) -> bool:
        """Return whether the run has been given elements since the last look. Only a pool's jobs can take them."""
        if self._allocation.stage is not Stage.ARRAY or self._allocation.elements:
            return False
        self._ledger.run.refresh()
        added = self._ledger.run.additions.elements
        self._extend(new := range(max(self._end, added.start), added.stop))
        self._end = max(self._end, added.stop)
        return bool(new)

    def _list_shard(self, shard: str) -> _ShardListing:
        counts: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        folder = self._ledger.run.ledger / shard
        for kind, element, *rest in (name.split(".") for name in names_in(folder)):
            is_outdated = kind == FAILED and int(rest[0]) < self._ledger.generation
            is_outdated |= kind in (DONE, FAILED) and int(element) == REDUCER  # It may have to run again.
            if kind in ("claim", "outcome", DONE, FAILED) and not is_outdated:
                counts[kind][int(element)] += 1
        claims, outcomes = counts["claim"], counts["outcome"]
        remaining = self._shards[shard] = [each for each in self._shards[shard] if each not in counts[DONE]]
        wanted = [each for each in remaining if each not in self._ledger.skipped]
        return _ShardListing(
            unclaimed=[each for each in wanted if not claims[each]],
            running=[each for each in remaining if claims[each] > outcomes[each]],
            stopped=[
                each for each in wanted if 0 < claims[each] <= outcomes[each] and each not in counts[FAILED]
            ],
        )

    def _list_open_shards(self) -> Iterator[_ShardListing]:
        return (self._list_shard(shard) for shard, remaining in self._shards.items() if remaining)

    def running(self) -> Iterator[int]:
        """Yield the elements that have a claim without an outcome."""
        return (element for listing in self._list_open_shards() for element in listing.running)

    def may_be_over(self) -> bool:
        """Return False if any element is running or has yet to start. True must be confirmed from the full ledger."""
        is_cancelled = self._ledger.is_cancelled
        listings = (self._list_shard(shard) for shard in reversed(self._shards))
        return not any(listing.running or (listing.unclaimed and not is_cancelled) for listing in listings)

    def pending(self) -> Iterator[int]:
        """Yield the elements that can be claimed, stopped ones first. Each is loaded into the ledger beforehand."""
        has_found_any = True
        while has_found_any or self._take_additions():
            has_found_any = False
            stopped = (element for listing in self._list_open_shards() for element in listing.stopped)
            for element in chain(stopped, *map(self._unclaimed_in, self._shards)):
                if (
                    state := self._ledger.load_element(element)
                ) is State.CANCELLED and self._ledger.is_cancelled:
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
            # After losing a race, skip ahead by the lane, or the same supervisors would race for the next one too.
            claim = self._ledger.last_claim(element)
            offset = 0 if claim and claim.allocation == self._allocation.number else self._allocation.lane
