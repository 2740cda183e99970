"""The model card, from the templates in `hub_cards/`."""

import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from omop_prognosis.disclosure.counts import min_cell_count
from omop_prognosis.metric_names import UNSEEN
from omop_prognosis.report.estimates import METRIC_NAMES, estimate
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.manifest import CARD
from omop_prognosis.wording import on_days

_SHOWN = (
    "patients",
    "samples",
    "events",
    "roc_auc",
    "c_index",
    "pr_auc",
    "brier",
    "calibration_slope",
    "observed_expected",
)


def as_markdown_text(value: Any) -> str:
    """Users' text must not become a link, an image, HTML, a heading or another table cell."""
    text = re.sub(r"[\\`*_\[\]|#~!]|(?<=\w):(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(str(value).split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def write_card(
    bundle: Bundle, attrition: pd.DataFrame, metrics: pd.DataFrame | None = None, cautions: Sequence[str] = ()
) -> None:
    """`attrition` and `metrics` are the published tables, with small counts hidden."""
    rows, shown = [], []
    if metrics is not None:
        shown = [metric for metric in _SHOWN if (metrics["metric"] == metric).any()]
        own = metrics[(metrics["model"] == bundle.name) & (metrics["lookback"] == bundle.manifest.lookback)]
        for (split, horizon), found in own[own["split"].isin(UNSEEN)].groupby(["split", "horizon"], sort=False):
            rows.append([split, f"{horizon:g}", *(estimate(found[found["metric"] == metric]) for metric in shown)])
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: files("hub_cards").joinpath(name).read_text(encoding="utf-8")),
        finalize=as_markdown_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    gives_risk = dict(zip(bundle.horizons, bundle.is_probability, strict=True))
    is_model = bundle.manifest.kind == "model"
    card = templates.get_template(f"{bundle.manifest.kind}.md").render(
        manifest=bundle.manifest,
        design=bundle.study.design,
        looks_ahead=bundle.study.cohort.looks_ahead,
        attrition=attrition.to_numpy(),
        metrics=rows,
        on_days=on_days,
        min_cell_count=min_cell_count(),
        columns=[METRIC_NAMES[metric] for metric in shown],
        with_risks=[day for day, gives in gives_risk.items() if gives],
        only_ranks=[day for day, gives in gives_risk.items() if not gives],
        is_calibrated=any(bundle.manifest.calibration.get(bundle.method, ())),
        notes=[*cautions, *(bundle.fitted.notes if is_model else ())],
    )
    (bundle.folders.public / CARD).write_text(card, encoding="utf-8")
