"""Puts the two reports together: the one that may be shared, and its owner's, in which nothing is hidden."""

import base64
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from omop_prognosis.disclosure.counts import is_hiding, min_cell_count
from omop_prognosis.folder import RunFolder, write_csv
from omop_prognosis.report import figures, flow_chart, methods, stability, tables, threshold_tables
from omop_prognosis.report.caveats import caveats
from omop_prognosis.report.findings import Findings
from omop_prognosis.report.incidence import cumulative_incidence, incidence_by_risk
from omop_prognosis.report.performance import Smoothed, calibration_curves, performance, smoothed
from omop_prognosis.report.tripod import tripod
from omop_prognosis.wording import format_days


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)


def render(template: str, **content: Any) -> str:
    """An HTML template, filled in with its text escaped."""
    return _templates().get_template(template).render(days=format_days, min_cell_count=min_cell_count(), **content)


def embedded(svg: bytes) -> str:
    """A picture as a data URL, so that the page needs no other file."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


@dataclass
class Reports:
    """Writes a run's reports. What both of them show is worked out and drawn once."""

    folder: RunFolder
    curves: Mapping[str, Sequence[Smoothed]]  # by split
    _drawn: dict[Hashable, dict[str, bytes]] = field(default_factory=dict)

    @classmethod
    def of(cls, findings: Findings, folder: RunFolder) -> "Reports":
        """Call it outside `nothing_hidden`, so that the curves that the reports share are fit to publish."""
        return cls(folder, {split: list(smoothed(findings, split)) for split in findings.splits})

    def _file(self, *parts: str) -> Path:
        return self.folder.file(*(parts if is_hiding() else ("patients", *parts)))

    def _picture(
        self, name: str, draw: Callable[[], Figure | None], content: Hashable = None, kinds: Sequence[str] = ("pdf",)
    ) -> str | None:
        """Save a figure as SVG and other `kinds`. If its `content` is given, it is drawn only once for that."""
        key = name, is_hiding() if content is None else content
        if key not in self._drawn:
            figure = draw()
            self._drawn[key] = {kind: figures.rendered(figure, kind) for kind in ("svg", *kinds)} if figure else {}
        for kind, picture in self._drawn[key].items():
            self._file("figures", f"{name}.{kind}").write_bytes(picture)
        return embedded(self._drawn[key]["svg"]) if self._drawn[key] else None

    def _pictures(self, findings: Findings) -> dict[str, str | None]:
        histories = {
            bundle.name: pd.DataFrame(bundle.fitted.history)
            for bundle, scores in zip(findings.bundles, findings.scores, strict=True)
            if bundle.fitted.history and scores.lookback == findings.leading.lookback
        }
        boxes = flow_chart.steps(findings.attrition), flow_chart.split_boxes(findings)
        wanted: dict[str, tuple[Any, ...]] = {
            "flow-chart": (partial(flow_chart.flow_chart, *boxes), boxes),
            "cumulative-incidence": (partial(cumulative_incidence, findings),),
            "importance": (partial(figures.importance_bars, findings.importance, findings.models), "the same"),
            "learning-curves": (partial(figures.learning_curves, histories, findings.models), "the same"),
        }
        for split in findings.splits:
            curves = tuple(one for one in self.curves[split] if findings.is_shown(one.scores, split, one.horizon))
            wanted[f"performance-{split}"] = (partial(performance, findings, split),)
            wanted[f"calibration-{split}"] = (partial(calibration_curves, findings, curves), curves)
            wanted[f"risk-groups-{split}"] = (partial(incidence_by_risk, findings, split),)
            wanted[f"instability-{split}"] = (partial(stability.instability_plot, findings, split),)
        for one in findings.importance if not is_hiding() else ():
            if one.method == "SHAP":
                wanted[f"shap-{one.model}"] = (partial(figures.shap_summary, one), None, ["png"])
        with figures.style():
            return {name: self._picture(name, *how) for name, how in wanted.items()}

    def write(self, findings: Findings) -> None:
        """Write `report.html`, with its figures and tables beside it. Inside `nothing_hidden`, they go in patients/."""
        characteristics, requested = tables.characteristics(findings), list(tables.requested(findings))
        coefficients, metrics = tables.coefficients(findings), findings.results.metrics
        named = {"characteristics": characteristics, "coefficients": coefficients}
        named |= {f"table{number}": table for number, (_, table) in enumerate(requested, 1)}
        for name, table in named.items():
            if len(table):
                write_csv(table, self._file("tables", f"{name}.csv"))
        page = render(
            "report.html",
            findings=findings,
            design=findings.study.design,
            shareable=is_hiding(),
            tables=tables,
            stability=stability,
            threshold_tables=threshold_tables,
            pictures=self._pictures(findings),
            characteristics=characteristics,
            coefficients=coefficients,
            requested=requested,
            caveats=caveats(findings.study, findings.labels),
            reasons=sorted(set(metrics["note"][metrics["value"].isna()])),
            methods=methods.paragraphs(said := methods.sentences(findings)),
            settings=methods.settings(findings),
            tripod=tripod(findings, said),
        )
        self._file("report.html").write_text(page, encoding="utf-8")
