"""How soon the command line answers."""

from pathlib import Path

from timing import OURS, process


def startup(work: Path) -> None:
    mistyped = ["run", "cdk", "--cdm", "x", "--out", "y"]
    for title, arguments in {"`--help`": ["--help"], "`plugins`": ["plugins"], "a mistyped study": mistyped}.items():
        costs = (process(work, *OURS, *arguments, fails=arguments is mistyped) for _ in range(3))
        print(f"| {title} | {min(costs, key=lambda cost: cost.seconds)} | | | |", flush=True)
