"""Runs each piece of work beside its baseline, on simulated data, and prints a Markdown table.

python benchmarks/run.py WORK_FOLDER [NAME ...]
"""

import pkgutil
import sys
from pathlib import Path

BESIDE_BASELINES = {
    "meds-etl": "peers:meds_etl",
    "cehrbert-data": "peers:cehrbert_data",
    "pretraining": "pretraining:pretraining",
    "scoring": "scoring:scoring",
    "bootstrap": "resampling:bootstrap",
}
BENCHMARKS = BESIDE_BASELINES | {name: f"{name}:{name}" for name in ("gpu", "startup")}
BENCHMARKS |= {name: f"commands:{name}" for name in ("small", "large", "dense", "scale")}

if len(sys.argv) < 2 or set(sys.argv[2:]) - set(BENCHMARKS):
    sys.exit(f"{__doc__}\nNames: {', '.join(BENCHMARKS)}. With none, the first {len(BESIDE_BASELINES)} run.")
work = Path(sys.argv[1]).absolute()
work.mkdir(parents=True, exist_ok=True)
print("| Work | Ours | Baseline | Ratio | Check |\n|---|---|---|---|---|", flush=True)
for name in sys.argv[2:] or BESIDE_BASELINES:
    pkgutil.resolve_name(BENCHMARKS[name])(work)
