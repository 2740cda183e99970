"""The report of a meta-analysis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import pandas as pd

from omop_prognosis.folder import RunFolder
from omop_prognosis.report import figures
from omop_prognosis.report.forest import as_text, forest_plots, metric_title
from omop_prognosis.report.page import embedded, render
from omop_prognosis.sharing.provenance import RECALIBRATED_HERE
from omop_prognosis.sharing.site_results import SiteResults
from omop_prognosis.wording import format_days, listed, on_days

_PLOTTED = ("roc_auc", "c_index", "observed_expected", "calibration_slope")
_FEW_SITES = 5


@dataclass(frozen=True)
class PooledFindings:
    """The sites, and the tables of `pooled.csv` and `sites.csv`."""

    sites: Sequence[SiteResults]
    pooled: pd.DataFrame
    by_site: pd.DataFrame

    @property
    def horizon(self) -> float:
        """The longest at which anything was pooled."""
        found = self.pooled.dropna(subset="value")
        return (found if len(found) else self.pooled)["horizon"].max()

    def title(self, model: str, lookback: float) -> str:
        """A model's name, with its look-back if there are several."""
        return f"{model}@{lookback:g}d" if self.pooled["lookback"].nunique() > 1 else model

    def summary(self) -> list[str]:
        """A sentence on each model at the longest horizon."""
        sentences = []
        for key, rows in self.pooled[self.pooled["horizon"] == self.horizon].groupby(["model", "lookback"], sort=False):
            parts = [
                f"{metric_title(row['metric'])} is {as_text(row)} over {row['sites']} sites"
                + f", and {as_text(row, prediction=True)} is expected at a new one" * (row["sites"] > 2)
                for _, row in rows.dropna(subset="value").iterrows()
                if row["metric"] in ("roc_auc", "observed_expected")
            ]
            found = ". ".join(parts) or "fewer than two sites gave an estimate"
            sentences.append(f"{self.title(*key)} at {format_days(self.horizon)}: {found}.")
        return sentences

    def cautions(self) -> list[str]:
        """What a reader must know before trusting the pooled estimates."""
        found, unused = [], self.left_out_rows()
        if len(unused):
            counts = unused["site"].value_counts(sort=False)
            found.append(
                f"{len(unused)} of the sites' {len(self.by_site)} estimates were hidden, missing or without an "
                f"interval, and are left out: {listed(f'{count} at {site}' for site, count in counts.items())}. "
                "Sites with few events hide most, so the pooled figures describe the larger ones."
            )
        if 1 < (fewest := self.pooled["sites"][self.pooled["value"].notna()].min()) < _FEW_SITES:
            found.append(
                f"Estimates here rest on as few as {fewest} sites. With under {_FEW_SITES}, the variance between sites "
                "is poorly known, so intervals are wide, and an I² of 0% does not show that sites agree."
            )
        if internal := [site.name for site in self.sites if site.provenance.split == "test"]:
            found.append(
                f"The results of {listed(internal)} are on test patients of the database that the study was run on. "
                "For a model developed there, that is internal validation, which tends to look better than external."
            )
        models = [model for site in self.sites for model in site.provenance.models]
        if any(one.calibration == RECALIBRATED_HERE and one.name in set(self.pooled["model"]) for one in models):
            found.append(
                "Each site recalibrated the models on half its patients, and judged them on the rest. The calibration "
                "here is what to expect after that step, and not of the models as they were published."
            )
        if leaks := self.by_site["site"][self.by_site["note"].str.startswith("near-perfect")].unique().tolist():
            found.append(f"A ROC-AUC of {listed(leaks)} is near-perfect, for which leakage is likelier than skill.")
        return found

    def left_out_rows(self) -> pd.DataFrame:
        """The estimates that are hidden, missing or without a standard error."""
        return self.by_site[~self.by_site["usable"]]

    def site_table(self) -> list[list[str]]:
        """Each site's counts, for the model that scored most of its patients."""
        rows = self.by_site[self.by_site["horizon"] == self.horizon]
        fullest = rows.sort_values("patients", ascending=False, kind="stable").drop_duplicates("site").sort_index()
        fullest = fullest.set_index("site")
        return [
            [site.name, str(site.provenance.split), *map(_count, fullest.loc[site.name, ["patients", "events"]])]
            for site in self.sites
        ]

    def left_out_table(self) -> Iterator[list[str]]:
        """By site and reason, the models, horizons and metrics that it applies to."""
        for (site, note), rows in self.left_out_rows().groupby(["site", "note"]):
            alike: dict[tuple[str, str], list[str]] = {}
            for key, own in rows.groupby(["model", "lookback"], sort=False):
                by_horizon = own.groupby("horizon")["metric"].agg(self._metrics)
                for metrics, horizons in by_horizon.groupby(by_horizon):
                    alike.setdefault((on_days(horizons.index), metrics), []).append(self.title(*key))
            yield from ([site, listed(models), *what, note] for what, models in alike.items())

    def _metrics(self, names: pd.Series) -> str:
        return "all" if len(names) == self.pooled["metric"].nunique() else ", ".join(map(metric_title, names))

    def identities(self) -> list[list[str]]:
        """Each model's hash, which any site can find in its own provenance.json."""
        keys = dict.fromkeys(zip(self.pooled["model"], self.pooled["lookback"], strict=True))
        models = {key: model for site in self.sites for key, model in site.models.items()}
        return [[self.title(*key), format_days(key[1]), models[key].weights] for key in keys]


def _count(count: Any) -> str:
    return "not given" if pd.isna(count) else f"{count:,}"


def _cells(row: pd.Series, sites: int) -> list[str]:
    start = [metric_title(row["metric"]), f"{row['sites']} of {sites}"]
    if pd.isna(row["value"]):
        return [*start, "not pooled", *[""] * 4]
    tau = f"{row['tau2'] ** 0.5:.3f}" + f" ({row['scale']})" * (row["scale"] != "none")
    chance = "< 0.001" if row["q_p_value"] < 0.001 else f"{row['q_p_value']:.3f}"
    return [*start, as_text(row), as_text(row, prediction=True), tau, f"{row['i2']:.0%}", f"{row['q']:.1f} ({chance})"]


def write_pooled_report(findings: PooledFindings, folder: RunFolder) -> None:
    """Write `report.html`, with its forest plots beside it. The longest horizon comes first."""
    sections, place = [], ["model", "lookback", "horizon"]
    pooled = findings.pooled.sort_values("horizon", ascending=False, kind="stable")
    by_site = findings.by_site.groupby(place)
    for number, (key, rows) in enumerate(pooled.groupby(place, sort=False), 1):
        plotted, picture = rows[rows["metric"].isin(_PLOTTED)].dropna(subset="value"), None
        if len(plotted):
            with figures.style():
                figure = forest_plots(plotted, by_site.get_group(key))
                files = {kind: figures.rendered(figure, kind) for kind in ("svg", "pdf")}
            for kind, content in files.items():  # by number, since a model's name is another site's text
                folder.file("figures", f"forest-{number}.{kind}").write_bytes(content)
            picture = embedded(files["svg"])
        table = [_cells(row, len(findings.sites)) for _, row in rows.iterrows()]
        title = f"{findings.title(*key[:2])} at {format_days(key[2])}"
        sections.append({"title": title, "table": table, "picture": picture, "number": number})
    shown = {"findings": findings, "study": findings.sites[0].study, "sections": sections}
    page = render("pooled.html", release=version("omop-prognosis"), **shown)
    folder.file("report.html").write_text(page, encoding="utf-8")
