"""What in a CDM threatens a study, worst first. `check` opens with it, and the report repeats it in round numbers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import pandas as pd

from omop_prognosis.cdm import audit
from omop_prognosis.cdm.reasons import Dropped, LabValue, Reason, Repaired
from omop_prognosis.cdm.view import CdmView
from omop_prognosis.clock import DAY, has_time_of_day
from omop_prognosis.disclosure.counts import rounded_count
from omop_prognosis.labelling.attrition import Cause, Exclusion
from omop_prognosis.labelling.labels import Selection
from omop_prognosis.sources.schema import AS_GIVEN
from omop_prognosis.study import Study
from omop_prognosis.wording import listed

_TABLES_OF_FOLLOW_UP = ("person", "observation_period", "death", "visit_occurrence", "cohort")


class Threat(IntEnum):
    """What a finding can make wrong, from the worst."""

    LABELS = 0
    INPUTS = 1
    NOTHING = 2  # a habit of the database, which is allowed for


@dataclass(frozen=True)
class Finding:
    """`count` of `total` things have this fault. `detail` stays out of the report."""

    threat: Threat
    finding: str
    count: int
    total: int
    unit: str  # rows, people, sets or files
    remedy: str
    detail: str = ""


def data_quality(cdm: CdmView, study: Study | None = None, selection: Selection | None = None) -> list[Finding]:
    """The findings on the tables that have been read."""
    decisive = {*selection.cohort_sets, *selection.outcome_sets} if selection else set(cdm.labs)
    found = [*_of_rows(cdm, selection), *_of_labs(cdm, decisive, labs_of_models(study, cdm)), *_of_the_source(cdm)]
    if selection:
        found += [*_of_concept_sets(cdm, selection), *_of_follow_up(cdm, selection)]
    return worst_first(found)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Those with a count, by what they threaten and then by their share."""
    counted = (one for one in findings if one.count)
    return sorted(counted, key=lambda one: (one.threat, -one.count / one.total, one.finding))


def shareable(findings: Iterable[Finding]) -> pd.DataFrame:
    """The findings that threaten something, with rows and people in round numbers."""
    rows = []
    for one in findings:
        shown = rounded_count if one.unit in ("rows", "people") else str
        if one.threat is not Threat.NOTHING:
            count = f"{shown(one.count)} of {shown(one.total)} {one.unit}"
            rows.append((one.threat.name.lower(), one.finding, count, one.remedy))
    return pd.DataFrame(rows, columns=["threatens", "finding", "count", "remedy"])


def _of_rows(cdm: CdmView, selection: Selection | None) -> Iterator[Finding]:
    cutoffs = selection.table["cutoff_time"] if selection else pd.Series()
    counts_in_hours = (has_time_of_day(cutoffs) & (cutoffs % DAY > 0)).any()
    for name, counts in audit.row_counts(cdm, audit.tables_read(cdm)).items():
        threat = Threat.LABELS if name in _TABLES_OF_FOLLOW_UP or name.endswith(AS_GIVEN) else Threat.INPUTS
        reasons: dict[Reason, int] = {**counts.dropped, **counts.repaired}  # type: ignore[dict-item]
        for reason, rows in reasons.items():
            what = f"{audit.title(name)}: {'dropped: ' * isinstance(reason, Dropped)}{reason}"
            level, remedy = Threat.NOTHING if reason.is_harmless else threat, reason.remedy
            if reason is Repaired.MIDNIGHT and counts_in_hours:
                level, remedy = threat, "Supply times of day: this study counts in hours."
            yield Finding(level, what, rows, max(counts.read, rows), "rows", remedy)


def labs_of_models(study: Study | None, cdm: CdmView) -> set[str]:
    """A sequence model reads every lab, and a feature set may name the few that it reads."""
    if study is None or (labs := study.features.labs) is None:
        return set(cdm.labs)
    return set(cdm.labs) if any(study.model(name).has_encoder for name in study.design.models) else set(labs)


def _of_labs(cdm: CdmView, decisive: set[str], inputs: set[str]) -> Iterator[Finding]:
    if cdm.tables.opened.get("measurement") is None:
        return
    for lab, rows in audit.lab_values(cdm).groupby("lab"):
        name = cdm.labs[lab].counts_as or lab
        for status, count in rows.groupby("status")["rows"].sum().items():
            if name in decisive | inputs and (remedy := LabValue(status).remedy):
                threat = Threat.LABELS if name in decisive else Threat.INPUTS
                yield Finding(threat, f"{lab}: {status}", int(count), int(rows["rows"].sum()), "rows", remedy)


def _of_the_source(cdm: CdmView) -> Iterator[Finding]:
    if files := cdm.engine.unread_files():
        tables = sum(rows is not None for rows in cdm.tables.opened.values())
        remedy = "If one holds a CDM table, put that table's name in its name."
        what = "Files or folders were not read, because their names are those of no CDM table"
        yield Finding(Threat.INPUTS, what, len(files), len(files) + tables, "files", remedy, listed(files))
    if cdm.concepts.lacks_hierarchy:
        sets = [cdm.concepts.sets[name] for name in cdm.concepts.used]
        what = "There is no concept_ancestor table, so concept sets match no descendants"
        remedy = "Add the vocabulary's concept_ancestor, or set `vocabulary_schema`."
        yield Finding(Threat.LABELS, what, sum(bool(one.with_descendants) for one in sets), len(sets), "sets", remedy)


def ignored_site_sets(cdm: CdmView) -> list[Finding]:
    """Only once the study has read all the sets that it will."""
    names, named = cdm.concepts.unread_site_sets(), {*cdm.site.concept_sets, *cdm.site.local_codes}
    what = "The site file has codes for concept sets that this study does not read, so they have no effect"
    remedy = "If they should count, list them under a set that the study reads."
    return [Finding(Threat.INPUTS, what, len(names), len(named), "sets", remedy, listed(names))] if names else []


def _of_concept_sets(cdm: CdmView, selection: Selection) -> Iterator[Finding]:
    remedy = "If this hospital records them under other concepts, add those to `local_codes` in the site file."
    for part, names in (("outcome", selection.outcome_sets), ("cohort", selection.cohort_sets)):
        if empty := audit.empty_sets(cdm, names):
            what = f"The {part} reads concept sets that match no usable record: {', '.join(empty)}"
            yield Finding(Threat.LABELS, what, len(empty), len(names), "sets", remedy)


def _of_follow_up(cdm: CdmView, selection: Selection) -> Iterator[Finding]:
    table, kept = selection.table, selection.kept
    people = kept["person_id"].nunique()
    outside = table["person_id"][table["left_out"] == Exclusion.OUTSIDE_PERIODS].nunique()
    what = "People had a sample left out, because no observation period holds its index"
    remedy = "Give each person a period that covers their records."
    yield Finding(Threat.LABELS, what, outside, table["person_id"].nunique(), "people", remedy)
    if "cause" not in kept:
        return
    dead = kept[kept["death"].notna()]
    missed = dead["person_id"][dead["cause"] == Cause.END_OF_OBSERVATION].nunique()
    what = "Deaths fall outside follow-up, so those people count as censored"
    remedy = "If deaths are known for everyone, as from a registry, let observation periods run to them."
    yield Finding(Threat.LABELS, what, missed, dead["person_id"].nunique(), "people", remedy)
    if dead.empty:
        what = "Nobody in the cohort has a death on record"
        yield Finding(Threat.LABELS, what, people, people, "people", "If anyone died, add the death table.")
    if cdm.tables.infers_periods:
        what = "Observation periods were inferred from records, so censoring depends on care"
        yield Finding(Threat.LABELS, what, people, people, "people", "Add the observation_period table.")
