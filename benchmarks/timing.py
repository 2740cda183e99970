"""Times whole processes, and prints a row of ratios."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

OURS = [sys.executable, "-m", "omop_prognosis"]


@dataclass
class Cost:
    seconds: float
    gigabytes: float | None = None  # the peak of the largest process

    def __str__(self) -> str:
        return f"{self.seconds:,.2f} s" + (f", {self.gigabytes:.1f} GB" if self.gigabytes else "")


def process(work: Path, *arguments: object, fails: bool = False, env: dict[str, str] | None = None) -> Cost:
    log = work / "last.log"
    began = time.perf_counter()
    with log.open("w") as output:
        child = subprocess.Popen(
            list(map(str, arguments)), stdout=output, stderr=output, env=os.environ | (env or {}), cwd=work
        )
        _, status, usage = os.wait4(child.pid, 0)
    if bool(status) != fails:
        raise SystemExit(f"{arguments} failed:\n{log.read_text()[-3000:]}")
    return Cost(time.perf_counter() - began, usage.ru_maxrss / 1e6)


def hospital(work: Path, patients: int, seed: int = 0) -> Path:
    folder = work / f"hospital-{patients}-{seed}"
    if not (folder / "concept_ancestor.parquet").exists():
        process(work, *OURS, "simulate", "--patients", patients, "--seed", seed, "--out", folder)
    return folder


def report(work: str, ours: Cost, baseline: Cost, note: str = "") -> None:
    print(f"| {work} | {ours} | {baseline} | {baseline.seconds / ours.seconds:,.1f}x | {note} |", flush=True)
