"""How common each code is among some people, and how its values are distributed."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from omop_prognosis.contract.codes import Domain
from omop_prognosis.disclosure.counts import is_enough
from omop_prognosis.disclosure.quantiles import Histogram


@dataclass(frozen=True, repr=False)
class Census:
    """Counts of codes and values, for vocabularies and quantiles. Each mapping is by code name.

    Attributes:
        people: How many people were counted.
        patients: How many have each code.
        measured: How many have a number under it.
        events: How many events it has.
        domains: Its domain.
        histograms: The distribution of its numbers, if it has any.
        redundant: The derived codes that say no more than another code does. `common` leaves them out.
    """

    people: int = 0
    patients: Counter[str] = field(default_factory=Counter)
    measured: Counter[str] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    domains: dict[str, int] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    redundant: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"Census({self.people:,} people, {len(self.patients):,} codes)"

    def common(self, share: float = 0.0, most: int | None = None, domains: Iterable[Domain] = Domain) -> list[str]:
        """The codes that a vocabulary may hold. One of fewer people than the minimum cell count could identify them.

        Args:
            share: The least share of the people that must have a code.
            most: The most codes to give.
            domains: The domains to take them from.

        Returns:
            Their names, commonest first.
        """
        wanted = set(domains)
        names = [
            name
            for name, patients in self.patients.items()
            if is_enough(patients)
            and patients >= share * self.people
            and self.domains[name] in wanted
            and name not in self.redundant
        ]
        return sorted(names, key=lambda name: (-self.patients[name], name))[:most]

    def is_numeric(self, name: str) -> bool:
        """Whether enough people have a number under the code of this `name` for a model to read its values."""
        return is_enough(self.measured[name])
