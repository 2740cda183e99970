"""Start-up, the bootstrap, the COVID-19 search, and cost at scale."""

import shutil
import sys
import time
from pathlib import Path

import duckdb
import numpy as np
from timing import OURS, Cost, hospital, process, report


def startup(work: Path) -> None:
    def best(*arguments: object, fails: bool = False) -> Cost:
        return Cost(min(process(work, *arguments, fails=fails).seconds for _ in range(3)))

    baseline = best(sys.executable, "-c", "from transformers import Trainer")
    report("`--help`, beside importing `Trainer`", best(*OURS, "--help"), baseline)
    report("`plugins`", best(*OURS, "plugins"), baseline)
    report("a mistyped study", best(*OURS, "run", "cdk", "--cdm", "x", "--out", "y", fails=True), baseline)


def bootstrap(work: Path) -> None:
    from sklearn.metrics import average_precision_score, roc_auc_score

    from omop_prognosis import Labels
    from omop_prognosis.evaluation.bootstrap import Resamples
    from omop_prognosis.evaluation.estimators import Ranking

    random, people = np.random.default_rng(0), np.arange(12_000)
    risk = random.beta(1, 9, len(people))
    case = random.random(len(people)) < risk
    began = time.perf_counter()
    resamples = Resamples.of(people, 500, 0)
    found = resamples.estimate(Labels(np.where(case, 0.5, 2), case, ~case), 1, [[Ranking(risk, case)]])[0]
    ours = Cost(time.perf_counter() - began)
    draws = [np.repeat(people, counts) for counts in resamples.counts.T[1:]]
    began = time.perf_counter()
    looped = [
        (roc_auc_score(case[rows], risk[rows]), average_precision_score(case[rows], risk[rows])) for rows in draws
    ]
    theirs = Cost(time.perf_counter() - began)
    gap = np.abs(np.column_stack([found["roc_auc"], found["pr_auc"]])[1:] - looped).max()
    report(
        "500 resamples of ROC-AUC and PR-AUC, 12,000 patients, beside a scikit-learn loop",
        ours,
        theirs,
        f"equal to {gap:.0e}",
    )


def covid_search(work: Path) -> None:
    """The paper's search is timed on 20 of its 5,000 candidates, and scaled."""
    import omop_prognosis as op
    from omop_prognosis_tabular.model import Xgboost

    fit, spent = Xgboost.fit, []

    def timed(*arguments: object) -> np.ndarray:
        began = time.perf_counter()
        held_out = fit(*arguments)
        spent.append(time.perf_counter() - began)
        return held_out

    Xgboost.fit, scores = timed, []
    for options in ({}, {"search": "paper", "pooled": False, "candidates": 20}):
        shutil.rmtree(work / "out", ignore_errors=True)
        study = op.load_study("covid", {"split": {"use": "random", "test": 0.5}, "options.xgboost": options})
        metrics = op.run(study, hospital(work, 20_000), work / "out", models=["xgboost"]).metrics
        scores.append(metrics.query("split == 'test' and metric == 'roc_auc'")["value"].mean())
    Xgboost.fit = fit
    note = f"mean test ROC-AUC {scores[0]:.3f}, and {scores[1]:.3f} from the 20"
    report(
        "COVID-19 search, four horizons, beside 5,000 candidates x 10 folds (scaled)",
        Cost(spent[0]),
        Cost(spent[1] * 5000 / 21),
        note,
    )


def scale(work: Path) -> None:
    for patients in (92_000, 920_000):
        cdm = hospital(work, patients)
        rows = duckdb.sql(f"SELECT sum(num_rows) FROM parquet_file_metadata('{cdm}/*.parquet')").fetchone()[0]
        for step in (["cohort", "ckd"], ["tokenize"]):
            shutil.rmtree(work / "out", ignore_errors=True)
            cost = process(work, *OURS, *step, "--cdm", cdm, "--out", work / "out")
            print(f"| `{' '.join(step)}`, {patients:,} patients | {cost} | | | {rows:,} rows |", flush=True)
    shutil.rmtree(work / "out")
