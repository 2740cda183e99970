"""From a CDM to this month's risks at a second hospital, on simulated data.

python examples/python_api.py OUT
"""

import sys
from pathlib import Path

import omop_prognosis as op

out = Path(sys.argv[1])
home, away = op.simulate(1200, out / "home"), op.simulate(600, out / "away", seed=1)

study = op.load_study("ckd-monitor", {"horizons": [365, 730], "models": ["lasso"]})
run = op.run(study, home, out / "run")
print(run.metrics.query("split == 'test' and metric == 'roc_auc'"))

model = run.path / "models" / "lasso"
op.validate(model, away, out / "validation")
found = op.predict(model, away, out / "risks.parquet", as_of="2021-06-30")
op.explain(model, away, found.risks["person_id"].iloc[0], out / "patient.html", as_of="2021-06-30")
