"""Runs each piece of work beside its baseline, on simulated data, and prints a Markdown table.

python benchmarks/run.py WORK_FOLDER [NAME ...]
"""

import pkgutil
import sys
from pathlib import Path

BENCHMARKS = {
    "startup": "plain:startup",
    "bootstrap": "plain:bootstrap",
    "meds-etl": "peers:meds_etl",
    "covid-search": "plain:covid_search",
    "scale": "plain:scale",
}

if len(sys.argv) < 2 or set(sys.argv[2:]) - set(BENCHMARKS):
    sys.exit(f"{__doc__}\nNames: {', '.join(BENCHMARKS)}")
work = Path(sys.argv[1]).absolute()
work.mkdir(parents=True, exist_ok=True)
print("| Work | Ours | Baseline | Ratio | Check |\n|---|---|---|---|---|")
for name in sys.argv[2:] or BENCHMARKS:
    pkgutil.resolve_name(BENCHMARKS[name])(work)
