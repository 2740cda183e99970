"""Days, risks and lists as a reader sees them."""

from collections.abc import Iterable


def format_days(count: float) -> str:
    """As `1 day` or `1,825 days`."""
    return f"{count:,g} day{'' if count == 1 else 's'}"


def format_risk(risk: float) -> str:
    """As `3%` or `7.5%`."""
    return f"{100 * risk:g}%"


def listed(names: Iterable[str]) -> str:
    """As `a, b and c`."""
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def on_days(horizons: Iterable[float]) -> str:
    """As `day 7` or `days 180 and 365`."""
    names = [f"{day:g}" for day in sorted(set(horizons))]
    return f"day{'s' * (len(names) > 1)} {listed(names)}"
