"""A binary search for the first bad candidate, which gets round those that cannot be tested."""

from collections.abc import Callable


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
