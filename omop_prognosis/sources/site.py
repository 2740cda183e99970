"""The site file: what belongs to a hospital and not to a study. It never enters a run folder or a bundle."""

from datetime import date
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator

from omop_prognosis.contract.concept_sets import ConceptSet
from omop_prognosis.contract.labs import Lab, LabName
from omop_prognosis.disclosure.counts import DEFAULT_MIN_CELL_COUNT
from omop_prognosis.options import Options, read_settings, require_format
from omop_prognosis.sources.schema import AS_GIVEN, VOCABULARY_TABLES

FORMAT = 1


class Site(Options):
    """The keys of a site file: what belongs to a hospital, and not to a study."""

    format: int = FORMAT
    """The version of the file format."""
    cdm_schema: str | None = None
    """The schema of the clinical tables."""
    vocabulary_schema: str | None = None
    """The schema of the vocabulary, if it is another."""
    results_schema: str | None = None
    """The schema of the cohort table, if it is another."""
    cohort_table: str = "cohort"
    """The cohort table's name."""
    cohort_ids: dict[int, int] = {}
    """For a study's cohort id, the one that it has here."""
    time_zone: str = "UTC"
    """The IANA zone that times with an offset are moved to."""
    data_end: date | None = None
    """The last day of the data. Later records are dropped."""
    date_order: Literal["dmy", "mdy"] | None = None
    """Whether day or month comes first, in text that cannot show which."""
    decimal_mark: Literal[".", ","] | None = None
    """The decimal mark, in text that cannot show which."""
    concept_sets: dict[str, ConceptSet] = {}
    """Concept sets in place of the study's."""
    labs: dict[LabName, Lab] = {}
    """Labs to add or replace."""
    local_codes: dict[str, tuple[int, ...]] = {}
    """Concept ids to add to a set, by its name."""
    default_units: dict[str, str] = {}
    """For a lab, the unit of its results that have none."""
    local_units: dict[Annotated[int | str, Field(union_mode="left_to_right")], str] = {}
    """For a unit concept or text that is not understood, the unit that it means."""
    min_cell_count: int = Field(DEFAULT_MIN_CELL_COUNT, ge=2, le=1000)
    """The fewest people that a count, code or quantile outside `patients/` may describe."""
    scratch: str | None = None
    """A private folder for Spark, and for `check` to spill to."""
    spark: dict[str, str] = {}
    """Spark settings."""

    @field_validator("time_zone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            return ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError("expected an IANA time zone such as Asia/Seoul") from None


SiteFile = Site | str | Path | None


def locate(site: Site, name: str) -> tuple[str | None, str]:
    """The schema that holds the table of this `name` at a site, and what it is called there."""
    name = name.removesuffix(AS_GIVEN)
    if name == "cohort":
        return site.results_schema or site.cdm_schema, site.cohort_table.lower()
    return (site.vocabulary_schema if name in VOCABULARY_TABLES else None) or site.cdm_schema, name


def load_site(site: SiteFile) -> Site:
    """The settings in a site file, or the defaults."""
    if site is None or isinstance(site, Site):
        return site or Site()
    settings = read_settings(Path(site))
    require_format(settings.get("format", FORMAT), FORMAT, site)
    return Site.parse(settings, f"the site file {site}")
