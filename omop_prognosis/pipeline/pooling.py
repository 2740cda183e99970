"""From several sites' metrics to the two tables of a meta-analysis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from omop_prognosis.evaluation.meta_analysis import SCALES, random_effects
from omop_prognosis.sharing.site_results import ESTIMATE, SiteResults

_NUMBERS, _COUNTS = ["value", "low", "high"], ["patients", "events"]
_PREDICTION, _HETEROGENEITY = ["prediction_low", "prediction_high"], ["tau2", "i2", "q", "q_p_value"]
_POOLED = [*ESTIMATE, *_NUMBERS, "note", *_PREDICTION, *_HETEROGENEITY, "scale", "sites", "sites_left_out", *_COUNTS]
_BY_SITE = [*ESTIMATE, "site", "split", *_NUMBERS, "note", "usable", "weight", *_COUNTS]


def pooled_tables(
    sites: Sequence[SiteResults], models: Sequence[tuple[str, float]]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each pooled estimate, and one for each site's part in it, even if that site gave no number."""
    everything = pd.concat(site.metrics for site in sites)
    horizons, metrics = sorted(set(everything["horizon"])), [name for name in SCALES if name in set(everything.metric)]
    keys = [(*model, horizon, metric) for model in models for horizon in horizons for metric in metrics]
    wanted = pd.DataFrame(keys, columns=ESTIMATE)
    by_site = pd.concat(_estimates_of(site, wanted) for site in sites).sort_index(kind="stable").reset_index(drop=True)
    pooled = []
    for key, rows in by_site.groupby(ESTIMATE, sort=False):
        summary, by_site.loc[rows.index, ["note", "usable", "weight"]] = _pool(rows, key[-1])
        pooled.append(dict(zip(ESTIMATE, key, strict=True)) | summary)
    counts = dict.fromkeys(_COUNTS, "Int64")
    return pd.DataFrame(pooled, columns=_POOLED).astype(counts), by_site[_BY_SITE].astype(counts)


def _estimates_of(site: SiteResults, wanted: pd.DataFrame) -> pd.DataFrame:
    """The `wanted` rows of a site's metrics, with its counts."""
    table = wanted.merge(site.metrics, "left")
    for count in _COUNTS:
        table[count] = wanted.assign(metric=count).merge(site.metrics, "left")["value"].round()
    has_model = [key in site.models for key in zip(table["model"], table["lookback"], strict=True)]
    lacking = np.select(
        [np.logical_not(has_model), ~table["horizon"].isin(site.metrics["horizon"])],
        ["missing: the site has no results of this model", "missing: the site has no results at this horizon"],
        "missing: the site did not report this metric",
    )
    note = table["note"].mask(table["note"].fillna("").eq("") & table["value"].isna(), lacking)
    return table.assign(site=site.name, split=site.provenance.split, note=note, usable=False, weight=np.nan)


def _pool(rows: pd.DataFrame, metric: str) -> tuple[dict[str, Any], pd.DataFrame]:
    """One estimate's row of the pooled table, and each site's note, whether it is usable, and its weight."""
    scale = SCALES[metric]
    estimates, errors = scale.with_errors(*rows[_NUMBERS].to_numpy().T)
    used = ~np.isnan(errors)
    unusable = ~used & rows["value"].notna()
    parts = pd.DataFrame({"note": rows["note"], "usable": used, "weight": np.nan})
    parts.loc[unusable, "note"] = "no standard error: it has no interval with a width, or lies at the end of its range"
    notes = [f"{site} left out ({note})" for site, note in zip(rows["site"][~used], parts["note"][~used], strict=True)]
    summary = {"scale": scale.name, "sites": used.sum(), "sites_left_out": (~used).sum()}
    if used.sum() < 2:
        return summary | {"note": "; ".join(["not pooled: fewer than two sites gave an estimate", *notes])}, parts
    found = random_effects(estimates[used], errors[used])
    parts.loc[used, "weight"] = found.weights
    summary |= {name: float(scale.back(getattr(found, name))) for name in (*_NUMBERS, *_PREDICTION)}
    summary |= {name: getattr(found, name) for name in _HETEROGENEITY}
    summary |= rows.loc[used, _COUNTS].sum(skipna=False).to_dict()  # a total with a hidden part is unknown
    return summary | {"note": "; ".join(notes)}, parts
