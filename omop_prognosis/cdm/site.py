"""The site file: what belongs to a hospital and not to a study. It never enters a run folder or a bundle."""

from datetime import date
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator

from omop_prognosis.cdm.concept_sets import ConceptSet, anchor_files
from omop_prognosis.options import Options, read_toml, require_format

FORMAT = 1


class Site(Options):
    format: int = FORMAT
    cdm_schema: str | None = None
    vocabulary_schema: str | None = None
    results_schema: str | None = None
    cohort_table: str = "cohort"
    cohort_ids: dict[int, int] = {}
    time_zone: str = "UTC"
    data_end: date | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    decimal_mark: Literal[".", ","] | None = None
    concept_sets: dict[str, ConceptSet] = {}
    local_codes: dict[str, tuple[int, ...]] = {}
    default_units: dict[str, str] = {}
    local_units: dict[Annotated[int | str, Field(union_mode="left_to_right")], str] = {}  # by concept id or by text
    scratch: str | None = None
    spark: dict[str, str] = {}

    @field_validator("time_zone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            return ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError("expected an IANA time zone such as Asia/Seoul") from None


def load_site(site: Site | str | Path | None) -> Site:
    if site is None or isinstance(site, Site):
        return site or Site()
    settings = anchor_files(read_toml(Path(site)), Path(site).parent)
    require_format(settings.get("format", FORMAT), FORMAT, site)
    return Site.parse(settings, f"the site file {site}")
