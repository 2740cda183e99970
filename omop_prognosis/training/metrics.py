"""The CKD paper's seven metrics as `evaluate` modules that need no hub and write nothing."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
from scipy.special import softmax

from omop_prognosis.errors import UserError
from omop_prognosis.evaluation.estimators import Ranking, at_threshold

PAPER_METRICS = ("roc_auc", "pr_auc", "accuracy", "specificity", "precision", "recall", "f1")
_OUR_NAMES = {"precision": "ppv", "recall": "sensitivity"}


class PrognosisMetric(evaluate.Metric):
    """`predictions` are risks and `references` are 0 or 1. `config_name` is one of PAPER_METRICS."""

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"predictions": datasets.Value("float64"), "references": datasets.Value("int8")})
        return evaluate.MetricInfo(description=self.config_name, citation="", features=features)

    def _build_data_dir(self) -> str:
        return ""  # the base class would make a folder in the user's cache

    def _compute(
        self,
        predictions: Sequence[float],
        references: Sequence[int],
        threshold: float = 0.5,
        sample_weight: Sequence[float] | None = None,
    ) -> dict[str, float]:
        risk, case = np.asarray(predictions), np.asarray(references) == 1
        weights = np.ones((len(risk), 1)) if sample_weight is None else np.asarray(sample_weight, float)[:, None]
        with np.errstate(divide="ignore", invalid="ignore"):
            found = Ranking(risk, case)(weights) | at_threshold(risk >= threshold, case, None)(weights)
        name = str(self.config_name)
        return {name: float(found[_OUR_NAMES.get(name, name)][0])}


def load_metric(name: str) -> PrognosisMetric:
    if name not in PAPER_METRICS:
        raise UserError(f"No metric is named '{name}'. Choose from: {', '.join(PAPER_METRICS)}.")
    return PrognosisMetric(config_name=name, keep_in_memory=True)


def compute_metrics(prediction: Any) -> dict[str, float]:
    """For `Trainer(compute_metrics=...)` with two classes. Labels are 0 or 1, or a weight under each class."""
    labels, weights = prediction.label_ids, None
    if labels.ndim == 2:
        labels, weights = labels.argmax(axis=1), labels.sum(axis=1)
    given = {
        "predictions": softmax(prediction.predictions, axis=1)[:, 1],
        "references": labels,
        "sample_weight": weights,
    }
    return {name: load_metric(name).compute(**given)[name] for name in PAPER_METRICS}
