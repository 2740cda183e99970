"""Times whole processes, and prints rows of a Markdown table."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

OURS = [sys.executable, "-m", "omop_prognosis"]
_CALL = """
import json, pkgutil, sys
result = pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))
print("", json.dumps(result), sep="\\n")
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float  # the peak of the largest process
    log: tuple[tuple[float, str], ...] = ()  # each line of standard error, and when it came

    def __str__(self) -> str:
        return f"{duration(self.seconds)}, {self.gigabytes:.1f} GB"


def duration(seconds: float) -> str:
    return f"{seconds:,.{2 if seconds < 1 else 1 if seconds < 100 else 0}f} s"


def process(work: Path, *arguments: object, fails: bool = False, env: dict[str, str] | None = None) -> Cost:
    """A child starts with its parent's peak memory, so the parent must import nothing large."""
    with (work / "last.out").open("w") as output:
        began, words, env = time.perf_counter(), list(map(str, arguments)), os.environ | (env or {})
        child = subprocess.Popen(words, stdout=output, stderr=subprocess.PIPE, env=env, cwd=work, text=True)
        log = tuple((time.perf_counter() - began, line) for line in child.stderr)
        _, status, usage = os.wait4(child.pid, 0)
    if bool(status) != fails:
        raise SystemExit(f"{arguments} failed:\n{''.join(line for _, line in log)[-3000:]}")
    return Cost(time.perf_counter() - began, usage.ru_maxrss / 1e6, log)


def call(work: Path, function: Callable[..., Any], *arguments: object, **env: str) -> tuple[Cost, Any]:
    """A function's cost and result, in a process of its own. A result with `seconds` names the part that counts."""
    name, env = f"{function.__module__}:{function.__name__}", env | {"PYTHONPATH": str(Path(__file__).parent)}
    cost = process(work, sys.executable, "-c", _CALL, name, json.dumps(arguments, default=str), env=env)
    result = json.loads((work / "last.out").read_text().splitlines()[-1])
    return replace(cost, seconds=result.get("seconds", cost.seconds)) if isinstance(result, dict) else cost, result


def hospital(work: Path, patients: int, seed: int = 0) -> Path:
    folder = work / f"hospital-{patients}-{seed}"
    if not (folder / "concept_ancestor.parquet").exists():
        process(work, *OURS, "simulate", "--patients", patients, "--seed", seed, "--out", folder)
    return folder


def fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def report(work: str, ours: Cost, baseline: Cost, note: str = "") -> None:
    print(f"| {work} | {ours} | {baseline} | {baseline.seconds / ours.seconds:,.1f}x | {note} |", flush=True)
