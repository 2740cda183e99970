"""Small cell suppression: which counts of people may be published, and how."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

DEFAULT_MIN_CELL_COUNT = 10
HIDDEN = "hidden"
# Not an argument, so that a plugin which knows nothing of the site file still follows it.
_threshold = ContextVar("min_cell_count", default=DEFAULT_MIN_CELL_COUNT)


@contextmanager
def using_min_cell_count(count: int) -> Iterator[None]:
    """Apply a site's threshold inside this block. `open_cdm` does so for as long as the CDM is open."""
    earlier = _threshold.get()
    _threshold.set(count)
    try:
        yield
    finally:
        _threshold.set(earlier)


def nothing_hidden() -> AbstractContextManager[None]:
    """Inside this block no count is small or rounded, so whatever is worded in it belongs under `patients/`."""
    return using_min_cell_count(0)


def is_hiding() -> bool:
    """False inside `nothing_hidden`."""
    return min_cell_count() > 0


def min_cell_count() -> int:
    """The fewest people that a published number may describe.

    Returns:
        The site file's `min_cell_count` while a CDM is open, and otherwise 10.
    """
    return _threshold.get()


def is_enough(people: Any) -> Any:
    """Whether something that this many people have may be named in a bundle or report.

    Args:
        people: A count, or an array of counts.

    Returns:
        True where the count reaches the minimum cell count.
    """
    return people >= min_cell_count()


def is_small(*counts: float) -> bool:
    """Whether any of these counts must be suppressed. Zero need not be."""
    return any(count > 0 and not is_enough(count) for count in counts)


def hidden_parts(counts: Sequence[int]) -> set[int]:
    """Which parts of a published total to hide: the small ones, and others until together they are not small."""
    hidden = {position for position, count in enumerate(counts) if is_small(count)}
    for position in sorted(range(len(counts)), key=lambda position: counts[position]):
        if hidden and counts[position] and (len(hidden) < 2 or is_small(sum(counts[at] for at in hidden))):
            hidden.add(position)
    return hidden


def exact_count(count: int, hide: bool = False) -> str:
    """A count as published text. `hide` suppresses one that is not small itself, but would reveal one that is."""
    return f"<{min_cell_count()}" if is_small(count) else HIDDEN if hide else str(count)


def to_nearest_five(count: Any) -> Any:
    """Round a number or an array, so that a rate stored in a bundle does not give its count back."""
    return (count + 2.5) // 5 * 5


def rounded_count(count: int, hide: bool = False) -> str:
    """A count of people as text that may be published, such as in a cohort's `caveats`.

    Rounding protects counts that overlap with others in more ways than suppression alone can cover.

    Args:
        count: The exact count.
        hide: Whether to suppress it even if it is not small.

    Returns:
        The count to the nearest five that is not itself small, or a mark that it is suppressed.

    Examples:
        >>> rounded_count(7), rounded_count(23), rounded_count(0)
        ('<10', '25', '0')
    """
    rounded = int(to_nearest_five(count))
    if is_small(count) or not count or not is_hiding():
        return exact_count(count, hide)
    return exact_count(rounded if is_enough(rounded) else rounded + 5, hide)


def about(count: int) -> str:
    """A `rounded_count` for a sentence, which says so where it may be rounded."""
    return f"about {rounded_count(count)}" if is_hiding() and is_enough(count) else rounded_count(count)


def far_apart(counts: Iterable[int]) -> list[bool]:
    """Which of some overlapping totals to publish, so that none is small and no two differ by a small count.

    The earlier ones win.
    """
    visible, published = [], {0}
    for count in counts:
        visible.append(not is_small(*(abs(count - other) for other in published)))
        if visible[-1]:
            published.add(count)
    return visible


def attrition_counts(remaining: Sequence[int]) -> Iterable[tuple[str, str]]:
    """The people removed and remaining at each step of a flow chart, as published text."""
    visible = far_apart(reversed(remaining))[::-1]
    for step, count in enumerate(remaining):
        removed = remaining[step - 1] - count
        whole = (visible[step] and visible[step - 1]) or not removed
        yield exact_count(removed, hide=not whole) if step else "", exact_count(count, hide=not visible[step])
