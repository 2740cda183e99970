"""The model card, from the templates in `hub_cards/`."""

import re
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from omop_prognosis.evaluation.assess import UNSEEN
from omop_prognosis.report.words import estimate
from omop_prognosis.sharing.bundle import CARD, Bundle

_SHOWN = ("patients", "events", "roc_auc", "pr_auc", "brier", "calibration_slope", "observed_expected")


def as_markdown_text(value: Any) -> str:
    """Users' text must not become a link, an image, HTML, a heading or another table cell."""
    text = re.sub(r"[\\`*_\[\]|#~!]|(?<=\w):(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(str(value).split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def write_card(bundle: Bundle, attrition: pd.DataFrame, metrics: pd.DataFrame | None = None) -> None:
    """`attrition` and `metrics` are the published tables, with small counts hidden."""
    rows = []
    if metrics is not None:
        own = metrics[(metrics["model"] == bundle.name) & (metrics["lookback"] == bundle.manifest.lookback)]
        for (split, horizon), found in own[own["split"].isin(UNSEEN)].groupby(["split", "horizon"], sort=False):
            rows.append([split, f"{horizon:g}", *(estimate(found[found["metric"] == metric]) for metric in _SHOWN)])
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: files("hub_cards").joinpath(name).read_text(encoding="utf-8")),
        finalize=as_markdown_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    is_model = bundle.manifest.kind == "model"
    card = templates.get_template(f"{bundle.manifest.kind}.md").render(
        manifest=bundle.manifest,
        design=bundle.study.design,
        looks_ahead=bundle.study.cohort.looks_ahead,
        attrition=attrition.to_numpy(),
        metrics=rows,
        horizons=", ".join(f"{day:g}" for day in bundle.horizons),
        only_ranks=[f"{day:g}" for day, gives in zip(bundle.horizons, bundle.is_probability, strict=True) if not gives],
        notes=bundle.fitted.notes if is_model else (),
    )
    (bundle.folders.public / CARD).write_text(card, encoding="utf-8")
