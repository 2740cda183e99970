"""How soon the command line answers."""

import sys
from pathlib import Path

from timing import OURS, Cost, process, report


def startup(work: Path) -> None:
    def best(*arguments: object, fails: bool = False) -> Cost:
        return min((process(work, *arguments, fails=fails) for _ in range(3)), key=lambda cost: cost.seconds)

    baseline = best(sys.executable, "-c", "from transformers import Trainer")
    report("`--help`, beside importing `Trainer`", best(*OURS, "--help"), baseline)
    report("`plugins`", best(*OURS, "plugins"), baseline)
    report("a mistyped study", best(*OURS, "run", "cdk", "--cdm", "x", "--out", "y", fails=True), baseline)
