"""`check`: whether the data can carry a study. It writes nothing."""

import io
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from omop_prognosis.cdm import audit, schema
from omop_prognosis.cdm.site import load_site
from omop_prognosis.cdm.view import Cdm, open_cdm
from omop_prognosis.errors import UserError
from omop_prognosis.labelling import splits
from omop_prognosis.steps.prepare import Prepared, SiteFile, Source
from omop_prognosis.study import Study, StudyLike, load_study


def check(study: StudyLike | None, cdm: Source, site: SiteFile = None) -> dict[str, Any]:
    """Exact counts, for the data's own keeper. A study that cannot be run has its reason under `study.problem`."""
    loaded, site = None if study is None else load_study(study), load_site(site)
    with ExitStack() as stack:
        scratch = None
        if site.scratch and "://" not in site.scratch:
            Path(site.scratch).mkdir(parents=True, exist_ok=True)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=site.scratch)))
        view = stack.enter_context(open_cdm(cdm, site, loaded.concept_sets() if loaded else None, scratch))
        present = [name for name in schema.TABLES if view.tables.find(name) is not None]
        if not present:
            raise UserError(
                "Found no OMOP table. Give the folder that holds person.csv or person.parquet, or set `cdm_schema`."
            )
        found: dict[str, Any] = {}
        if set(present) <= set(schema.VOCABULARY_TABLES) and loaded is None:
            view.tables.note("There is a vocabulary here, but no patients.")
        else:
            view.periods  # noqa: B018  # notes it if they are inferred
            found["times"] = audit.midnight_shares(view)
            found["units"] = audit.lab_values(view).to_dict("records")
            if loaded:
                found["study"] = _expectations(loaded, view)
            matches = audit.concept_set_matches(view, view.concepts.used if loaded else view.concepts.sets)
            found["concept_sets"] = dict(sorted(matches.items()))
        return {"tables": audit.row_counts(view, present), **found, "notes": view.tables.notes}


def _expectations(study: Study, cdm: Cdm) -> dict[str, Any]:
    found: dict[str, Any] = {"name": study.design.name}
    cohort, _ = study.cohort, study.outcome  # a mistake in their options is an error, not a finding
    try:
        prepared = Prepared.of(study, cdm)
        outcomes = prepared.outcomes
        found |= {
            "attrition": dict(prepared.selection.steps),
            "people": prepared.labels["person_id"].nunique(),
            "samples": len(outcomes),
            "events": {f"{horizon:g}": int(outcomes.case(horizon).sum()) for horizon in study.design.horizons},
            "looks_ahead": cohort.looks_ahead,
        }
        for fold in splits.folds(study.design, prepared.labels):
            prepared.require_enough(fold)
    except UserError as problem:
        found["problem"] = str(problem)
    return found


def as_text(found: dict[str, Any]) -> str:
    console = Console(file=io.StringIO(), width=120, markup=False, emoji=False, highlight=False)

    def show(header: list[str], rows: list[list[Any]]) -> None:
        table = Table(*header, box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*(f"{cell:,}" if isinstance(cell, int) else cell for cell in row))
        console.print(table if rows else "", end="")

    def reasons(dropped: dict[str, int]) -> str:
        return "\n".join(f"{count:,}: {reason}" for reason, count in dropped.items())

    show(
        ["Table", "Read", "Kept", "Dropped"],
        [[name, t["read"], t["kept"], reasons(t["dropped"])] for name, t in found["tables"].items()],
    )
    times = found.get("times", {})
    show(
        ["Table", "Times at midnight", "Rows with a time of day"],
        [[name, *(f"{x:.0%}" for x in t.values())] for name, t in times.items()],
    )
    show(["Lab", "Unit given", "Values", "Rows"], [list(row.values()) for row in found.get("units", [])])
    matches = found.get("concept_sets", {})
    show(["Concept set", "Rows"], [[name, rows] for name, rows in matches.items() if rows])
    if unmatched := [name for name, rows in matches.items() if not rows]:
        console.print(f"Concept sets that match nothing: {', '.join(unmatched)}.\n")
    if study := found.get("study"):
        show(["Step", "People remaining"], list(map(list, study.get("attrition", {}).items())))
        show(["Horizon, days", "Events"], list(map(list, study.get("events", {}).items())))
        console.print(
            f"{study['name']} cannot be run. {study['problem']}"
            if "problem" in study
            else f"{study['name']} can be run."
        )
    return console.file.getvalue().rstrip()  # type: ignore[attr-defined]
