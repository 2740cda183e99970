"""Tries the GPU paths: trains and scores all three sequence models, against the CPU, and times the paper's size.

Without CUDA it rehearses the same steps on the CPU, at a small size.
"""

import csv
import json
from pathlib import Path

from pretraining import PAPER_SIZE, SMALL_SIZE, beside_stock
from timing import OURS, call, fresh, hospital, process

_MODELS = ["proq-bert", "proq-bert-paper", "cehr-bert"]
_WIDEST_GAP = 1e-4
_NO_HUB = {"HF_ENDPOINT": "http://127.0.0.1:9"}  # so that a call to the hub would stop the run


def card_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def gpu(work: Path) -> None:
    card = call(work, card_name)[1]
    name, trained = card or "the CPU, as a rehearsal", fresh(work / "out")
    overrides = ["horizons=[1460]", "outcome.decline=0.4", "resamples=20", f"models={json.dumps(_MODELS)}"]
    for model in _MODELS:  # each at its default size, for one epoch of each stage
        overrides += [f"options.{model}={{pretrain_epochs=1, epochs=1}}"] + [f"options.{model}.size=laptop"] * (
            not card
        )
    words = [word for setting in overrides for word in ("--set", setting)]
    cost = process(work, *OURS, "run", "ckd", "--cdm", hospital(work, 2000), "--out", trained, *words, env=_NO_HUB)
    stages = [line for _, line in cost.log if " sequences, " in line]
    if card and not all("cuda" in line for line in stages):
        raise SystemExit(f"Some training was not on the GPU:\n{''.join(stages)}")
    print(
        f"| `run` of the three sequence models on {name} | {cost} | | | {len(stages)} stages of training |", flush=True
    )

    risks = []
    for hidden in ({}, {"CUDA_VISIBLE_DEVICES": ""}):
        arguments = ["predict", trained, "--cdm", hospital(work, 100, 1), "--out", "risks.csv"]
        process(work, *OURS, *arguments, env=_NO_HUB | hidden)
        with (work / "risks.csv").open() as file:
            risks.append({(row["model"], row["person_id"]): float(row["risk"]) for row in csv.DictReader(file)})
    for model in _MODELS:
        gaps = [abs(risk - risks[1][key]) for key, risk in risks[0].items() if key[0] == model]
        print(
            f"| `{model}` on {name}, beside the CPU | | | | {len(gaps)} risks, equal to {max(gaps):.0e} |", flush=True
        )
        if not max(gaps) <= _WIDEST_GAP:
            raise SystemExit(f"The risks of {model} differ by more than {_WIDEST_GAP}.")
    beside_stock(work, PAPER_SIZE if card else SMALL_SIZE, patients=6000)
