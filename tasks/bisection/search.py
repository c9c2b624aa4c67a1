"""Binary search, and telling a change from noise. Nothing here knows what a candidate is."""

from collections.abc import Callable
from statistics import fmean

Measure = Callable[[], float | None]
"""Trains one candidate once more. A higher value is worse, and None says that it does not run."""
_MAX_PAIRS = 5
"""By chance, five values all lie above five others once in 252 times, whatever their distribution."""
_FAR_APART = 10
_MAX_LOOKS, _DOUBTFUL_SHARE = 3, 0.3


def first_bad(count: int, is_bad: Callable[[int], bool | None]) -> range:
    """Return the candidates, of 0 to `count` - 1, of which one is the first that is bad.

    What comes before them is known to be good, and the last to be bad. `is_bad` gives None for one that cannot be
    tested, and only then can the result hold more than one.
    """
    good, bad, skipped = -1, count - 1, set[int]()
    while untested := [index for index in range(good + 1, bad) if index not in skipped]:
        index = untested[(len(untested) - 1) // 2]
        match is_bad(index):
            case None:
                skipped.add(index)
            case True:
                bad = index
            case False:
                good = index
    return range(good + 1, bad + 1)


class Noise:
    """The search for a value that differs between two trainings of the same thing."""

    def __init__(self) -> None:
        self.spread = 0.0
        """The widest range that one candidate's values have had."""
        self._good = self._bad = 0.0

    def are_apart(self, good: Measure, bad: Measure) -> bool:
        """Train both in turns, until their values overlap, or are further apart than chance would put them."""
        lower, higher = list[float](), list[float]()
        while len(lower) < _MAX_PAIRS:
            if (low := good()) is None or (high := bad()) is None:
                return False
            lower, higher = [*lower, low], [*higher, high]
            self.spread = max(self.spread, max(lower) - min(lower), max(higher) - min(higher))
            if (gap := min(higher) - max(lower)) <= 0:
                return False
            if len(lower) > 1 and gap > _FAR_APART * self.spread > 0:
                break
        self._good, self._bad = fmean(lower), fmean(higher)
        return True

    def first_bad(self, count: int, measure: Callable[[int], float | None]) -> range | None:
        """Like `first_bad`, between the two that were last found apart. Candidate -1 is the good one.

        The search may go astray. So what it finds must be apart from the candidate before it, in new trainings, or the
        result is None.
        """
        found = first_bad(count, lambda index: self.is_bad(lambda: measure(index)))
        return found if self.are_apart(lambda: measure(found.start - 1), lambda: measure(found[-1])) else None

    def is_bad(self, measure: Measure) -> bool | None:
        """Whether a candidate is nearer to the bad one. One that lies in the middle is trained again."""
        values: list[float] = []
        while len(values) < _MAX_LOOKS and (value := measure()) is not None:
            values.append(value)
            share = (fmean(values) - self._good) / (self._bad - self._good)
            if abs(share - 0.5) > _DOUBTFUL_SHARE:
                break
        return share > 0.5 if values else None
