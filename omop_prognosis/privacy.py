"""Rules for what may leave `patients/`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

SMALLEST_COUNT = 10
SMALL, HIDDEN = f"<{SMALLEST_COUNT}", "hidden"


def is_small(*counts: float) -> bool:
    return any(0 < count < SMALLEST_COUNT for count in counts)


def hidden_parts(counts: Sequence[int]) -> set[int]:
    """Which parts of a published total to hide: the small ones, and others until together they are not small."""
    hidden = {position for position, count in enumerate(counts) if is_small(count)}
    for position in sorted(range(len(counts)), key=lambda position: counts[position]):
        if hidden and counts[position] and (len(hidden) < 2 or is_small(sum(counts[at] for at in hidden))):
            hidden.add(position)
    return hidden


def shown(count: int, hide: bool = False) -> str:
    return SMALL if is_small(count) else HIDDEN if hide else str(count)


def to_nearest_five(count: Any) -> Any:
    """Of a number or an array."""
    return (count + 2.5) // 5 * 5


def shown_roughly(count: int, hide: bool = False) -> str:
    """For counts that overlap with others in more ways than hiding alone can cover."""
    return shown(count if is_small(count) else int(to_nearest_five(count)), hide)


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


def shown_flow(remaining: Sequence[int]) -> Iterable[tuple[str, str]]:
    """`removed` and `remaining` at each step."""
    visible = far_apart(reversed(remaining))[::-1]
    for step, count in enumerate(remaining):
        removed = remaining[step - 1] - count
        whole = (visible[step] and visible[step - 1]) or not removed
        yield shown(removed, hide=not whole) if step else "", shown(count, hide=not visible[step])


def write_csv(table: "pd.DataFrame", path: Path, digits: int = 8) -> None:
    """A spreadsheet would run text that starts like a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    texts = {name: column.map(as_text) for name, column in table.select_dtypes(["object", "string"]).items()}
    table.assign(**texts).rename(columns=as_text).to_csv(path, index=False, float_format=f"%.{digits}g")
