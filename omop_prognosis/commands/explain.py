"""`explain`: one patient's timeline, risks and drivers."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.contract.registry import Registry
from omop_prognosis.errors import UserError
from omop_prognosis.folder import atomically
from omop_prognosis.pipeline.scoring import (
    cdm_for_scoring,
    eligible,
    end_of,
    read_timelines,
    require_suffix,
    risks_as_of,
    withheld,
)
from omop_prognosis.pipeline.workspace import PathLike
from omop_prognosis.report import figures
from omop_prognosis.report.attribution import by_removal, group_names
from omop_prognosis.report.page import embedded, render
from omop_prognosis.report.patient import patient_figure
from omop_prognosis.sharing.coverage import require_needs_met
from omop_prognosis.sharing.hub import ModelLike, load_model
from omop_prognosis.sources.site import SiteFile
from omop_prognosis.study import as_integers
from omop_prognosis.wording import format_days

_SHOWN = 10


@dataclass(frozen=True)
class PatientExplanation:
    """What `explain` drew.

    Attributes:
        risks: The risk, by horizon.
        drivers: By code name, how far it and the codes like it raise the risk at the longest horizon.
    """

    risks: pd.Series
    drivers: pd.Series


def explain(
    model: ModelLike,
    cdm: PathLike,
    person: int,
    out: PathLike,
    site: SiteFile = None,
    as_of: date | str | None = None,
    registry: Registry | None = None,
) -> PatientExplanation:
    """Draw one person's timeline, the risks that `predict` gives them at their latest cutoff, and what drove those.

    Args:
        model: A model folder, a hub id or a `Bundle`.
        cdm: A folder of CSV or Parquet files, a DuckDB or SQLite file, or a database URL.
        person: A person_id.
        out: The .html, .png, .svg or .pdf file to write.
        site: The hospital's site file.
        as_of: A date. Only what was known by its end is used, and each risk runs from then.
        registry: The plugins, if they are not just the installed and registered ones.

    Returns:
        The risks and their drivers.

    Examples:
        >>> explain("run/models/lasso", hospital, 1, "patient.html").risks.index.tolist()
        [1825]
    """
    path, now = Path(out), end_of(as_of)
    require_suffix(path, [".html", ".png", ".svg", ".pdf"])
    kind = path.suffix.lower().removeprefix(".")
    bundle = load_model(model, registry)
    with cdm_for_scoring(bundle.study, cdm, site, path, now) as (view, scratch):
        samples, others = eligible(bundle.study, view, now, person)
        if samples.empty:
            reason = others["reason"].iloc[0] if len(others) else "the id is not in the person table"
            raise UserError(f"That person has no risk to explain: {reason}.")
        timelines, samples = read_timelines(view, samples.tail(1), scratch, now, count_rows=False)
        timelines = timelines.within(bundle.manifest.lookback)
        require_needs_met(bundle, timelines, bundle.fitted.inputs)
        risks, barred = risks_as_of(bundle, timelines, now)[0], withheld(bundle, samples, now)
        risks[np.any(list(barred.values()), axis=0)[0]] = np.nan
        if np.isnan(risks).all():
            reason = next(
                (reason for reason, cells in barred.items() if cells[0, -1]), "the model lacks an input that it needs"
            )
            raise UserError(f"That person has no risk to explain: {reason}.")
        last = int(np.flatnonzero(~np.isnan(risks))[-1])
        table = by_removal(bundle, timelines, risk_of=lambda some: risks_as_of(bundle, some, now)[:, last]).table
        table = table[table["weight"] != 0].sort_values("weight", key=abs, ascending=False)
        drivers, names = table.set_index("feature")["weight"], group_names(table[:_SHOWN], bundle, view)
        timeline = next(timelines.map(lambda timeline: timeline))
    made = pd.Timestamp(samples["cutoff_time"].iloc[0], unit="s")
    title = f"Age {int(timeline.age()[0])}; {bundle.name}, from records up to {made:%Y-%m-%d %H:%M}"
    if bundle.revision:
        title += f"\n{bundle.revision}"
    since = "" if now is None else f", given no ending by {as_of}"
    with figures.style():
        figure = patient_figure(
            timeline, drivers[:_SHOWN], names, view.labs, bundle.horizons[: last + 1], risks[: last + 1], title, since
        )
        content = figures.rendered(figure, "svg" if kind == "html" else kind)
    if kind == "html":
        headline = f"The risk within {format_days(bundle.horizons[last])} of the index is {risks[last]:.1%}{since}."
        description = bundle.study.design.description
        content = render(
            "patient.html", person=person, description=description, headline=headline, picture=embedded(content)
        ).encode()
    with atomically(path, private=True) as partial:
        partial.write_bytes(content)
    return PatientExplanation(pd.Series(risks, as_integers(bundle.horizons)), drivers)
