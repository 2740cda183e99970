"""How much of the true risk's ROC-AUC above chance each model reaches, in the simulated scenarios.

python benchmarks/scenarios.py WORK_FOLDER [SCENARIO ...]
"""

import sys
from pathlib import Path

import pandas as pd

import omop_prognosis as op

STUDY = {
    "name": "scenario",
    "horizons": [365],
    "models": ["xgboost", "lasso", "proq-bert"],
    "cohort": {"use": "cohort-table", "cohort_definition_id": 1},
    "outcome": {"use": "cohort-table", "cohort_definition_id": 2},
}

work = Path(sys.argv[1])
print("| Scenario | True risk |", " | ".join(f"`{name}`" for name in STUDY["models"]), "|\n|---|---|---|---|---|")
for scenario in sys.argv[2:] or ("siblings", "answers", "order", "close-order"):
    cdm = work / scenario
    if not cdm.exists():
        op.simulate(12_000, cdm, scenario=scenario)
    run = op.run(STUDY, cdm, work / f"{scenario}-run")
    tested = run.labels.query("split == 'test'").merge(pd.read_parquet(cdm / "truth.parquet"))
    best = op.cumulative_dynamic_auc(op.Labels.of(tested), tested["risk"], 365)
    found = run.metrics.query("split == 'test' and metric == 'roc_auc'").set_index("model")["value"]
    cells = (f"{auc:.3f} ({(auc - 0.5) / (best - 0.5):.0%})" for auc in found[STUDY["models"]])
    print(f"| `{scenario}` | {best:.3f} |", " | ".join(cells), "|", flush=True)
