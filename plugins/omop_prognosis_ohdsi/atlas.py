"""ATLAS cohort definitions, run by OHDSI's ohdsi-circepy without writing to the source."""

import json
from pathlib import Path
from typing import Any

import ibis
import pandas as pd
from ibis import _
from pydantic import field_validator, model_validator

from omop_prognosis import DAY, Cdm, ConceptSet, UserError, day_end, read_text
from omop_prognosis_ohdsi import definitions
from omop_prognosis_ohdsi.additions import Additions
from omop_prognosis_ohdsi.tables import Entries, EntryCohort, EntryOutcome

_EPOCH = ibis.date("1970-01-01")


class _Tables:
    """The one method of an Ibis back end that the cohort engine calls when it materialises nothing."""

    def __init__(self, cdm: Cdm, additions: Additions) -> None:
        self.cdm, self.additions = cdm, additions

    def table(self, name: str, database: str | None = None) -> ibis.Table:
        if name == "observation_period":
            rows = self.cdm.periods.select(
                "person_id", observation_period_start_date=_.start, observation_period_end_date=_.end
            )
            rows = rows.mutate(observation_period_id=_.observation_period_start_date)
        elif name == "dose_era":
            rows = self.additions.own_periods(self.cdm)
        else:
            rows = self.cdm.as_given(name)
        dates = [column for column in rows.columns if column.endswith("_date")]
        if dates and name != "death":  # exports often leave the record id out, and the engine joins on it
            order = ibis.row_number().over(group_by="person_id", order_by=rows.columns)
            rows = rows.mutate(**{f"{name}_id": ibis.coalesce(rows[f"{name}_id"], order)})
        rows = self.additions.marked(rows) if name == "measurement" else rows
        return rows.mutate(
            **{date: (_EPOCH + (rows[date] // DAY).cast("int32").as_interval("D")).cast("date") for date in dates}
        )


class _FromAtlas(Entries):
    definition: str  # the JSON itself, so that it travels in a bundle; `file` reads it from a path

    @model_validator(mode="before")
    @classmethod
    def _read_file(cls, given: dict[str, Any]) -> dict[str, Any]:
        rest = {key: value for key, value in given.items() if key != "file"}
        return {**rest, "definition": read_text(Path(given["file"]))} if "file" in given else given

    @field_validator("definition")
    @classmethod
    def _is_a_cohort(cls, text: str) -> str:
        try:
            definitions.require_carried_out(json.loads(text))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError("That is not an ATLAS cohort definition: expected JSON with PrimaryCriteria.") from None
        return text

    @property
    def title(self) -> str:
        return "the ATLAS cohort"

    def entries(self, cdm: Cdm) -> ibis.Table:
        try:
            from circe.api import cohort_expression_from_json
            from circe.execution import build_cohort
        except ImportError:
            raise UserError(
                "An ATLAS cohort needs ohdsi-circepy. Install omop-prognosis with its [atlas] extra."
            ) from None
        definition = json.loads(self.definition)
        additions = Additions(definition)
        members = additions.codesets + [
            (listed["id"], concept)
            for listed in definition.get("ConceptSets") or ()
            for concept in cdm.concepts.expand(ConceptSet.from_atlas(json.dumps(listed), f"Concept set {listed['id']}"))
        ]
        try:
            rows = build_cohort(
                cohort_expression_from_json(json.dumps(definition)),
                backend=_Tables(cdm, additions),
                cdm_schema="cdm",
                codeset_table=cdm.upload(pd.DataFrame(members, columns=["codeset_id", "concept_id"], dtype="int64")),
                materialize=False,
                session_prefix="unused",  # without one, the engine registers a session in the database
            )
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"ohdsi-circepy cannot run this definition ({error}). Generate it in ATLAS, and use `cohort-table`."
            ) from None
        start = rows.start_date.cast("date").delta(_EPOCH, unit="day").cast("int64") * DAY
        return cdm.keep(rows.select("person_id", time=day_end(start)).distinct())


class AtlasCohort(_FromAtlas, EntryCohort):
    @property
    def looks_ahead(self) -> bool:
        return self.uses_later_records or definitions.looks_ahead(json.loads(self.definition))


class AtlasOutcome(_FromAtlas, EntryOutcome):
    pass
