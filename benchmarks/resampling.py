"""The bootstrap beside a plain loop, and the search for settings beside the COVID-19 paper's."""

import time
from dataclasses import replace
from pathlib import Path

from timing import call, fresh, hospital, report

_CANDIDATES_TIMED = 20


def bootstrap(work: Path) -> None:
    (ours, mine), (theirs, looped) = (call(work, resampled, side) for side in ("ours", "loop"))
    gap = max(abs(one - other) for one, other in zip(mine["values"], looped["values"], strict=True))
    title = "500 resamples of ROC-AUC and PR-AUC, 12,000 patients, beside a scikit-learn loop"
    report(title, ours, theirs, f"equal to {gap:.0e}")


def resampled(side: str) -> dict:
    import numpy as np
    from sklearn.metrics import average_precision_score, roc_auc_score

    from omop_prognosis import Labels
    from omop_prognosis.evaluation.bootstrap import Resamples
    from omop_prognosis.evaluation.estimators import Ranking

    random, people = np.random.default_rng(0), np.arange(12_000)
    risk = random.beta(1, 9, len(people))
    case = random.random(len(people)) < risk
    began = time.perf_counter()
    resamples = Resamples.of(people, 500, 0)
    if side == "ours":
        found = resamples.estimate(Labels(np.where(case, 0.5, 2), case, ~case), 1, [[Ranking(risk, case)]])[0]
        values = [*found["roc_auc"], *found["pr_auc"]]
    else:
        draws = [np.repeat(people, counts) for counts in resamples.counts.T]
        values = [score(case[rows], risk[rows]) for score in (roc_auc_score, average_precision_score) for rows in draws]
    return {"seconds": time.perf_counter() - began, "values": values}


def covid_search(work: Path) -> None:
    paper = {"search": "paper", "pooled": False, "candidates": _CANDIDATES_TIMED}
    (ours, mine), (theirs, sampled) = (call(work, searched, hospital(work, 20_000), options) for options in ({}, paper))
    scaled = replace(theirs, seconds=theirs.seconds * 5000 / (_CANDIDATES_TIMED + 1))  # the winner is fitted twice
    note = f"mean test ROC-AUC {mine['roc_auc']:.3f}, and {sampled['roc_auc']:.3f} from the {_CANDIDATES_TIMED} timed"
    report("COVID-19 search, four horizons, beside 5,000 candidates x 10 folds (scaled)", ours, scaled, note)


def searched(cdm: str, options: dict) -> dict:
    import omop_prognosis as op
    from omop_prognosis_tabular.model import Xgboost

    fit, spent = Xgboost.fit, []

    def timed(*arguments: object) -> object:
        began = time.perf_counter()
        held_out = fit(*arguments)
        spent.append(time.perf_counter() - began)
        return held_out

    Xgboost.fit = timed
    study = op.load_study("covid", {"split": {"use": "random", "test": 0.5}, "options.xgboost": options})
    metrics = op.run(study, cdm, fresh(Path("out")), models=["xgboost"]).metrics
    return {"seconds": sum(spent), "roc_auc": metrics.query("split == 'test' and metric == 'roc_auc'")["value"].mean()}
