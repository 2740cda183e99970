"""What would follow from acting at thresholds of risk: the same thresholds and the same patients for every model."""

from collections.abc import Iterator, Sequence

import numpy as np

from omop_prognosis.arrays import group_sum_matrix
from omop_prognosis.evaluation.groups import Group, Row, reason_not_estimable
from omop_prognosis.evaluation.kernels import Estimates, WithCounts, confusion_metrics, net_benefit_of_shares
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.metric_names import DECISIONS, RECLASSIFICATION, TREAT_ALL


def on_common_patients(models: Sequence[Scores], rows: np.ndarray, column: int) -> tuple[list[Scores], np.ndarray]:
    """The models that give half or more as many risks as any other at `rows`, and which of those samples all do."""
    scored = [(one, ~np.isnan(one.risk[rows, column])) for one in models if one.is_probability[column]]
    most = max((mask.sum() for _, mask in scored), default=0)
    scored = [(one, mask) for one, mask in scored if 2 * mask.sum() >= max(most, 1)]
    return [one for one, _ in scored], np.all([mask for _, mask in scored], axis=0)


def decision_kernel(
    thresholds: Sequence[float], risk: np.ndarray, reference: np.ndarray, case: np.ndarray
) -> WithCounts:
    """The metrics at each of some ascending thresholds, as "THRESHOLD METRIC", from one table of bands of risk.

    Reclassification is against the `reference` risks (Pencina, D'Agostino and Steyerberg, Stat Med 2011;30:11).
    """
    bands = len(thresholds) + 1
    own, other = (np.searchsorted(thresholds, one, "right") for one in (risk, reference))
    sums = group_sum_matrix(2 * (own * bands + other) + case, 2 * bands**2)

    def estimate(weights: np.ndarray, counts: np.ndarray) -> Estimates:
        table = (sums @ weights).reshape(bands, bands, 2, -1)  # by own band, the reference's band, and being a case
        drawn = (sums @ counts).reshape(bands, 2 * bands, -1).sum(axis=1)
        everyone = table.sum(axis=(0, 1))
        found: Estimates = {}
        for at, threshold in enumerate(thresholds, 1):
            parts = table[:at], table[at:], table[at:, :at], table[:at, at:]
            below, above, up, down = (part.sum(axis=(0, 1)) for part in parts)
            false, true = up - down
            metrics = confusion_metrics(np.concatenate([below, above]), threshold) | {
                "flagged": drawn[at:].sum(axis=0) / drawn.sum(axis=0),
                "events_up": up[1] / everyone[1],
                "events_down": down[1] / everyone[1],
                "non_events_up": up[0] / everyone[0],
                "non_events_down": down[0] / everyone[0],
                "nri_events": true / everyone[1],
                "nri_non_events": (down[0] - up[0]) / everyone[0],
                "net_benefit_difference": net_benefit_of_shares(true, false, threshold) / everyone.sum(axis=0),
            }
            found |= {f"{threshold} {name}": values for name, values in metrics.items()}
        return found

    return WithCounts(estimate)


def decisions(
    whole_split: Group, models: Sequence[Scores], thresholds: Sequence[float], reference: str | None
) -> Iterator[Row]:
    """The rows of `thresholds.csv` for one split and horizon. Where the `reference` is not compared, the first is."""
    for lookback in dict.fromkeys(one.lookback for one in models) if thresholds else ():
        alike = [one for one in models if one.lookback == lookback]
        members, common = on_common_patients(alike, whole_split.rows, whole_split.column)
        if not members or reason_not_estimable((group := whole_split.where(common)).labels, group.horizon):
            continue
        members.sort(key=lambda one: one.model != reference)
        risks = {TREAT_ALL: np.ones(len(group.rows))} | {one.model: group.risk(one) for one in members}
        yield from ({"lookback": lookback} | row for row in _compared(group, risks, thresholds, members[0].model))


def _compared(group: Group, risks: dict[str, np.ndarray], thresholds: Sequence[float], reference: str) -> Iterator[Row]:
    case, counts = group.labels.case(group.horizon), group.counts()
    kernels = [[decision_kernel(thresholds, risk, risks[reference], case)] for risk in risks.values()]
    found = group.resamples.estimate(group.labels, group.horizon, kernels)
    for threshold in thresholds:
        for (model, risk), estimates in zip(risks.items(), found, strict=True):
            flagged = risk >= threshold
            place = {"model": model, "threshold": threshold, "reference": ""} | counts
            whole, by_outcome = (place | group.cells(flagged, by_outcome=split) for split in (False, True))
            if model == TREAT_ALL:
                yield whole | {"metric": "patients", "value": counts["patients"], "note": ""}
                yield by_outcome | {"metric": "events", "value": counts["events"], "note": ""}
                rows = {"net_benefit": by_outcome}
            else:
                rows = dict.fromkeys(DECISIONS, by_outcome) | {"flagged": whole}
            if model not in (TREAT_ALL, reference):
                crossed = place | {"reference": reference} | group.cells(flagged, risks[reference] >= threshold)
                rows |= dict.fromkeys(RECLASSIFICATION, crossed)
            for metric, row in rows.items():
                yield row | group.describe(metric, {metric: estimates[f"{threshold} {metric}"]}, True)
