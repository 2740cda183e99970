"""Expands concept sets against one CDM's vocabulary."""

from collections.abc import Callable, Iterable
from functools import cached_property

import ibis
import pyarrow as pa

from omop_prognosis.catalogue import Catalogue
from omop_prognosis.contract.concept_sets import ConceptSet
from omop_prognosis.errors import UnknownName, UserError
from omop_prognosis.sources.engine import Engine

_LONGEST_LITERAL_LIST = 200


class Concepts:
    """The members of each concept set at one hospital, and which sets have been `used`."""

    def __init__(
        self,
        engine: Engine,
        catalogue: Catalogue,
        table: Callable[[str], ibis.Table | None],
        note: Callable[[str], None],
    ) -> None:
        self._engine, self._table, self._note = engine, table, note
        site = engine.site
        for name in sorted({*site.concept_sets, *site.local_codes} - {*catalogue.concept_sets, *site.labs}):
            note(f"The site file names the concept set '{name}', which this study does not have. Is it misspelt?")
        self.catalogue = catalogue.extended(site.concept_sets, site.labs)
        self.sets = self.catalogue.concept_sets
        self._hierarchy: dict[int, list[int]] = {}
        self.lacks_hierarchy = False
        self.used: dict[str, frozenset[int]] = {}

    def ids(self, *names: str) -> list[int]:
        """The members of these sets at this site."""
        for name in names:
            if name not in self.sets:
                if name in self.catalogue.registry.names("concept set"):
                    self.catalogue.registry.entry("concept set", name)  # it names the plugins that both claim it
                raise UnknownName(f"No concept set is named '{name}'. Define it under [concept_sets] in the study.")
            if name not in self.used:
                self.used[name] = self.members(name)
        return sorted(set().union(*(self.used[name] for name in names)))

    def members(self, name: str) -> frozenset[int]:
        """As `ids`, without counting the set as one that the study reads."""
        site, found = self._engine.site, self.expand(self.sets[name])
        for part in self.sets[name].parts:
            found.update(site.local_codes.get(part, ()), self.expand(site.concept_sets.get(part, ConceptSet())))
        return frozenset(found.union(site.local_codes.get(name, ())) - {0})

    def unread_site_sets(self) -> list[str]:
        """The sets that the site file names and nothing has read, so that its codes for them have had no effect."""
        site, read = self._engine.site, {part for name in self.used for part in (name, *self.sets[name].parts)}
        return sorted({*site.concept_sets, *site.local_codes} - read)

    def expand(self, members: ConceptSet) -> set[int]:
        """The ids in a set, by this CDM's vocabulary."""
        found = {*members.ids, *members.with_descendants, *self._descendants_of(members.with_descendants)}
        if members.with_mapped:
            links = self._table("concept_relationship")
            if links is None:
                raise UserError("A concept set includes mapped concepts, which needs the table concept_relationship.")
            roots = set(members.with_mapped) & set(members.with_descendants)
            links = links.filter(
                self.among(links.concept_id_2, {*members.with_mapped, *self._descendants_of(roots)}),
                links.relationship_id == "Maps to",
                links.invalid_reason.fill_null("") == "",
            )
            found.update(self._engine.fetch(links.select("concept_id_1"))["concept_id_1"].to_pylist())
        return found - self.expand(members.exclude) if members.exclude else found

    def _descendants_of(self, roots: Iterable[int]) -> list[int]:
        if wanted := set(roots) - set(self._hierarchy):
            # One scan serves every named set.
            parts = [part for members in self.sets.values() for part in (members, members.exclude) if part]
            self._read_hierarchy(wanted.union(*(part.with_descendants for part in parts)) - set(self._hierarchy))
        return [member for root in roots for member in self._hierarchy[root]]

    @cached_property
    def has_hierarchy(self) -> bool:
        """Whether the CDM has a `concept_ancestor` table with rows in it."""
        table = self._table("concept_ancestor")
        return table is not None and self._engine.fetch(table.limit(1)).num_rows > 0

    def _read_hierarchy(self, roots: set[int]) -> None:
        self._hierarchy |= {root: [] for root in roots}
        table = self._table("concept_ancestor")
        if table is None or not self.has_hierarchy:
            self.lacks_hierarchy = True
            self._note("There is no concept_ancestor table, so concept sets match their listed ids and no descendants.")
            return
        pairs = self._engine.fetch(table.drop_null().filter(lambda t: self.among(t.ancestor_concept_id, roots)))
        self._hierarchy |= pairs.to_pandas().groupby("ancestor_concept_id")["descendant_concept_id"].agg(list).to_dict()

    def among(self, column: ibis.Column, ids: Iterable[int]) -> ibis.Column:
        """Whether a column holds one of these ids."""
        listed = sorted(ids)
        if len(listed) <= _LONGEST_LITERAL_LIST:
            return column.isin(listed or [-1])
        return column.isin(self._engine.upload(pa.table({"id": pa.array(listed, pa.int64())})).id)

    def names(self, ids: Iterable[int]) -> dict[int, str]:
        """The names of those of these concepts that the CDM has a name for."""
        table = self._table("concept")
        if table is None:
            return {}
        found = self._engine.fetch(table.filter(self.among(table.concept_id, ids), table.concept_name.notnull()))
        return dict(zip(found["concept_id"].to_pylist(), found["concept_name"].to_pylist(), strict=True))

    def ancestors(self, ids: Iterable[int]) -> dict[int, tuple[int, ...]]:
        """The ancestors of those of these concepts that have any beside themselves."""
        table = self._table("concept_ancestor")
        if table is None:
            return {}
        ancestor, descendant = table.ancestor_concept_id, table.descendant_concept_id
        pairs = self._engine.fetch(table.filter(self.among(descendant, ids), ancestor != descendant).distinct())
        found = pairs.group_by("descendant_concept_id").aggregate([("ancestor_concept_id", "list")]).to_pydict()
        ordered = (tuple(sorted(ancestors)) for ancestors in found["ancestor_concept_id_list"])
        return dict(zip(found["descendant_concept_id"], ordered, strict=True))
