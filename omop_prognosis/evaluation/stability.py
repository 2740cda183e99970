"""How far results, and single patients' risks, move when the split and the training are repeated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from omop_prognosis.contract.design import Design
from omop_prognosis.evaluation.assess import assess
from omop_prognosis.evaluation.groups import Row
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.metric_names import METRIC_COLUMNS, REPEATED, UNSEEN
from omop_prognosis.study import as_integers

_TASK = METRIC_COLUMNS[:4]


@dataclass(frozen=True)
class Repeat:
    """One split of the labelled samples, and the predictions of the models that were trained on it."""

    labels: pd.DataFrame
    scores: Sequence[Scores]

    @property
    def held_out(self) -> pd.DataFrame:
        return self.labels[self.labels["split"].isin(UNSEEN)]


def metrics_by_repeat(design: Design, repeats: Sequence[Repeat]) -> pd.DataFrame:
    """The `REPEATED` metrics of each repeat, in its own test and external patients, with no intervals."""
    design = design.model_copy(update={"resamples": 0})
    tables = [
        assess(design, labels, labels[[]], one.scores).metrics.assign(repeat=number)
        for number, one in enumerate(repeats, 1)
        if len(labels := one.held_out)
    ]
    return pd.concat(tables, ignore_index=True).query(f"metric in {REPEATED}") if tables else pd.DataFrame()


def stability(design: Design, repeats: Sequence[Repeat], by_repeat: pd.DataFrame) -> pd.DataFrame:
    """The rows of `stability.csv`. Nothing is hidden yet: they carry the counts that `disclosure` judges them by."""
    spread = by_repeat.dropna(subset="value").groupby([*_TASK, "metric"], sort=False, as_index=False)
    results = spread.agg(
        **{name: ("value", how) for name, how in (("value", "mean"), ("sd", "std"), ("min", "min"), ("max", "max"))},
        repeats=("value", "size"),
        events=("events", "min"),
        non_events=("non_events", "min"),
    )
    rows = [*results.to_dict("records"), *_movements(design, repeats)]
    return pd.DataFrame(rows, columns=[*results, "threshold", "patients", "fewest"]).assign(note="")


def held_out_risks(repeats: Sequence[Repeat], model: int, split: str, column: int) -> pd.DataFrame:
    """One model's risks at one horizon, by sample id and repeat, of the samples that two or more had in a `split`.

    A repeat that trained on a patient has NaN, since its risk for them would show overfitting and not instability.
    """
    risks = {}
    for number, one in enumerate(repeats):
        scores, ids = one.scores[model], one.labels.index[one.labels["split"] == split]
        risks[number] = pd.Series(scores.risk[scores.rows_of(ids), column], ids)
        risks[number] = risks[number] if scores.is_probability[column] else risks[number] * np.nan
    return pd.DataFrame(risks).dropna(thresh=2)


def _movements(design: Design, repeats: Sequence[Repeat]) -> Iterator[Row]:
    for split in UNSEEN:
        for column, horizon in enumerate(as_integers(design.horizons)):
            for model, scores in enumerate(repeats[0].scores):
                if len(risks := held_out_risks(repeats, model, split, column)):
                    people = repeats[0].labels["person_id"].loc[risks.index]
                    task = dict(zip(_TASK, (scores.model, scores.lookback, horizon, split), strict=True))
                    task |= {"repeats": int(risks.notna().any().sum()), "patients": people.nunique()}
                    yield from (task | row for row in _moved(risks.to_numpy(), people, design.thresholds_at(horizon)))


def _between_two(values: np.ndarray) -> np.ndarray:
    """Each row's mean absolute difference between two of its numbers. Unlike a range, it does not grow with them."""
    total, pairs = np.zeros(len(values)), np.zeros(len(values))
    for one, other in combinations(values.T, 2):
        gap = np.abs(one - other)
        total, pairs = total + np.nan_to_num(gap), pairs + ~np.isnan(gap)
    return total / pairs


def _moved(risks: np.ndarray, people: pd.Series, thresholds: Sequence[float]) -> Iterator[Row]:
    def fewest(marked: np.ndarray) -> int:
        return min(filter(None, (people[marked].nunique(), people[~marked].nunique())))

    change = _between_two(risks)
    high = np.quantile(change, 0.95)
    yield {"metric": "risk_change", "value": change.mean(), "fewest": people.nunique()}
    yield {"metric": "risk_change_p95", "value": high, "fewest": fewest(change >= high)}
    for threshold in thresholds:
        differs = _between_two(np.where(np.isnan(risks), np.nan, risks >= threshold))
        yield {"metric": "flag_change", "threshold": threshold, "value": differs.mean(), "fewest": fewest(differs > 0)}
