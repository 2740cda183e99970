"""`check`: what to know before trusting a CDM with a study. It leaves no file behind."""

import io
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from omop_prognosis.catalogue import Catalogue
from omop_prognosis.cdm import audit
from omop_prognosis.cdm.reasons import Repaired
from omop_prognosis.cdm.view import CdmView, open_cdm
from omop_prognosis.contract.registry import Registry
from omop_prognosis.errors import UnknownName, UserError
from omop_prognosis.labelling.labels import EmptyCohort, Selection
from omop_prognosis.pipeline.cohort import LabelledCohort, label_cohort
from omop_prognosis.pipeline.data_quality import Threat, data_quality, ignored_site_sets, labs_of_models, worst_first
from omop_prognosis.pipeline.feasibility import leave_out_unfollowed_horizons, require_enough
from omop_prognosis.pipeline.sample_size import NAGELKERKE, advice_on_testing, events_by_split, sample_sizes
from omop_prognosis.pipeline.trial import require_valid_options, try_study
from omop_prognosis.pipeline.workspace import PathLike
from omop_prognosis.report.people import RACES
from omop_prognosis.sources.schema import EVENT_TABLES, TABLES, VOCABULARY_TABLES
from omop_prognosis.sources.site import SiteFile, load_site
from omop_prognosis.study import Study, StudyLike, load_study
from omop_prognosis.wording import listed

_HEADINGS = {
    Threat.LABELS: "These can make the cohort or its labels wrong, worst first:",
    Threat.INPUTS: "These can make the models' inputs wrong:",
    Threat.NOTHING: "These habits of the database are allowed for:",
}


def check(
    study: StudyLike | None, cdm: PathLike, site: SiteFile = None, registry: Registry | None = None
) -> dict[str, Any]:
    """Say whether a CDM can carry a study, and what in it threatens the study. It leaves no file behind.

    Args:
        study: The study, or None to cover every table, concept set and lab.
        cdm: A folder of CSV or Parquet files, a DuckDB or SQLite file, or a database URL.
        site: The hospital's site file.
        registry: The plugins, if they are not just the installed and registered ones.

    Returns:
        What `check --json` prints: `findings`, worst first, and then the counts behind them. They are exact, so keep
        them inside the hospital. A study that cannot be run has its reason under `study.problem`. One that can
        has `study.splits`, `study.sample_size`, `study.advice` and `run_time`.

    Examples:
        >>> check(None, hospital)["tables"]["person"]
        {'read': 300, 'kept': 300, 'dropped': {}}
    """
    loaded, site = None if study is None else load_study(study, registry=registry), load_site(site)
    if loaded:
        require_valid_options(loaded)
    began, runnable = time.perf_counter(), None
    catalogue = loaded.catalogue if loaded else Catalogue.from_registry(registry)
    with ExitStack() as stack:
        scratch = None
        if site.scratch and "://" not in site.scratch:
            Path(site.scratch).mkdir(parents=True, exist_ok=True)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=site.scratch)))
        view = stack.enter_context(open_cdm(cdm, site, catalogue, scratch))
        # A study opens the cohort table and concept_relationship itself, if it needs them.
        unused = ("cohort", "concept_relationship") if loaded else ()
        present = [name for name in TABLES if name not in unused and view.tables.find(name) is not None]
        view.tables.reads_cohorts = loaded is None
        if not present:
            raise UserError(
                "Found no OMOP table. Give the folder that holds person.csv or person.parquet, or set `cdm_schema`."
            )
        found: dict[str, Any] = {"findings": []}
        if set(present) <= set(VOCABULARY_TABLES) and loaded is None:
            view.tables.note("There is a vocabulary here, but no patients.")
        else:
            found, runnable = _findings(view, loaded)
        counts = audit.row_counts(view, dict.fromkeys([*present, *audit.tables_read(view)]))
        if runnable:  # last, so that what the trial reads is in no count
            reading, trial = time.perf_counter() - began, try_study(runnable, scratch)
            found["study"] |= {"parameters": trial.features, "sample_size": sample_sizes(runnable, trial.features)}
            total = reading + sum(filter(None, trial.seconds.values()))
            found["run_time"] = {"seconds": total, "reading": reading, "models": trial.seconds}
    tables = {
        name: {"read": one.read, "kept": one.kept, "dropped": {str(why): rows for why, rows in one.dropped.items()}}
        for name, one in counts.items()
    }
    repairs = {name: {str(how): rows for how, rows in one.repaired.items()} for name, one in counts.items()}
    times = {
        name: {
            "at_midnight": one.repaired.get(Repaired.MIDNIGHT, 0) / one.kept,
            "with_time_of_day": one.timed / one.kept,
        }
        for name, one in counts.items()
        if name in EVENT_TABLES and one.kept
    }
    return {**found, "tables": tables, "repairs": repairs, "times": times, "notes": view.tables.notes}


def _findings(cdm: CdmView, study: Study | None) -> tuple[dict[str, Any], LabelledCohort | None]:
    cdm.tables.periods  # noqa: B018  # notes it if they are inferred
    found: dict[str, Any] = {}
    units, sets, selection, runnable = audit.lab_values(cdm), set(cdm.concepts.sets), None, None
    if study:
        found["study"], selection, runnable = _expectations(study, cdm)
        sets = {*cdm.sets_read, *(selection.outcome_sets if selection else ())}
        units = units[units["lab"].isin(labs_of_models(study, cdm) | sets)]
        sets |= set(study.features.window.concept_sets)
    matches = audit.concept_set_matches(cdm, sorted(sets))
    findings = data_quality(cdm, study, selection)
    if study and selection and "cause" in selection.table:
        cdm.concepts.ids(*RACES)  # which the report reads
        findings = worst_first([*findings, *ignored_site_sets(cdm)])
    listing = [asdict(one) | {"threat": one.threat.name.lower()} for one in findings]
    return {"findings": listing, **found, "concept_sets": matches, "units": units.to_dict("records")}, runnable


def _expectations(study: Study, cdm: CdmView) -> tuple[dict[str, Any], Selection | None, LabelledCohort | None]:
    """What the study would find, whom it selects, and its cohort if it can be run."""
    found: dict[str, Any] = {"name": study.design.name, "looks_ahead": study.cohort.looks_ahead}
    selection = runnable = None
    try:
        labelled = label_cohort(study, cdm)
        selection, outcomes = labelled.selection, labelled.outcomes()
        found |= {
            "people": labelled.labels["person_id"].nunique(),
            "samples": len(outcomes),
            "events": {f"{horizon:g}": int(outcomes.case(horizon).sum()) for horizon in study.design.horizons},
            "splits": events_by_split(labelled),
        }
        leave_out_unfollowed_horizons(labelled)
        found["cautions"] = labelled.cautions
        for fold in labelled.folds():
            require_enough(labelled, fold)
        found["advice"], runnable = advice_on_testing(labelled), labelled
    except UnknownName:
        raise
    except UserError as problem:
        selection = problem.selection if isinstance(problem, EmptyCohort) else selection
        found["problem"] = str(problem)
    if selection:
        found["attrition"] = {str(step): people for step, people in selection.steps}
    return found, selection, runnable


def _duration(seconds: float) -> str:
    """To one significant figure, which is more than the estimate has."""
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            count = float(f"{seconds / length:.1g}")
            return f"about {count:,.0f} {unit}{'s' * (count > 1)}"
    return "under a minute"


def _run_time(estimate: dict[str, Any]) -> str:
    text = f"Reading and fitting should take {_duration(estimate['seconds'])} on this machine."
    for name, seconds in estimate["models"].items():
        if seconds and seconds >= 60:
            text += f" {name} takes {_duration(seconds)}."
    if unknown := [name for name, seconds in estimate["models"].items() if seconds is None]:
        text += f" That leaves out {listed(unknown)}."
    return text


def as_text(found: dict[str, Any]) -> str:
    """The page that the command prints."""
    console = Console(file=io.StringIO(), width=120, markup=False, emoji=False, highlight=False)

    def show(header: list[str], rows: list[list[Any]]) -> None:
        table = Table(*header, box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*(f"{cell:,}" if isinstance(cell, int) else cell for cell in row))
        console.print(table if rows else "", end="")

    if study := found.get("study"):
        verdict = f"cannot be run. {study['problem']}" if "problem" in study else "can be run."
        console.print(f"{study['name']} {verdict}", *study.get("cautions", ()), end="\n\n")
    for threat, heading in _HEADINGS.items():
        if findings := [one for one in found["findings"] if one["threat"] == threat.name.lower()]:
            console.print(heading)
            for one in findings:
                detail = f" ({one['detail']})" if one["detail"] else ""
                remedy = "" if threat is Threat.NOTHING else f"\nRemedy: {one['remedy']}"
                line = f"{one['count']:,} of {one['total']:,} {one['unit']}. {one['finding']}{detail}.{remedy}"
                console.print(Padding(line, (0, 0, int(bool(remedy)), 2), expand=False))
    if not found["findings"]:
        console.print("Nothing was found that threatens the labels or the models' inputs.")
    if study:
        show(["Step", "People remaining"], list(map(list, study.get("attrition", {}).items())))
        splits = [list((row | {"horizon": f"{row['horizon']:g}"}).values()) for row in study.get("splits", ())]
        show(["Split", "Horizon, days", "People", "Samples", "Events", "Competing events", "Censored"], splits)
    if study and "run_time" in found:
        console.print(
            f"Riley's minimum sample size, for a regression on {study['parameters']:,} features with a Nagelkerke "
            f"R-squared of {NAGELKERKE}:"
        )
        counts = ("effective_people", "people_needed", "parameters_supported")
        sizes = [[f"{row['horizon']:g}", f"{row['risk']:.1%}", *map(row.get, counts)] for row in study["sample_size"]]
        show(["Horizon, days", "Risk", "Effective people", "People needed", "Parameters supported"], sizes)
        longest = study["sample_size"][-1]
        if longest["effective_people"] < longest["people_needed"]:
            console.print("The development set is below that minimum. Use fewer features, or more patients.")
        console.print(*study["advice"], _run_time(found["run_time"]), sep="\n")
    timed = {name: f"{shares['with_time_of_day']:.0%}" for name, shares in found["times"].items()}
    tables = [
        [audit.title(name), one["read"], one["kept"], timed.get(name, "")] for name, one in found["tables"].items()
    ]
    show(["Table", "Read", "Kept", "With a time of day"], tables)
    matches = found.get("concept_sets", {})
    show(["Concept set", "Rows"], [[name, rows] for name, rows in matches.items() if rows or study])
    units = [list(row.values()) for row in found.get("units", []) if not study or row["lab"] in matches]
    show(["Lab", "Unit given", "Values", "Rows"], units)
    return "\n".join(line.rstrip() for line in console.file.getvalue().splitlines()).rstrip()  # type: ignore[attr-defined]
