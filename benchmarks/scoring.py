"""Scoring beside stock `Trainer.predict`: one network, the same people, and both sorted by length."""

import time
from pathlib import Path

from timing import OURS, call, fresh, hospital, process, report

_BRIEFLY = [  # 2 layers x 64, and the weights do not matter
    "options.proq-bert-paper={size='laptop', pretrain_epochs=0, epochs=1, per_horizon=false}",
    "models=['proq-bert-paper']",
    "resamples=20",
]


def scoring(work: Path) -> None:
    trained, overrides = fresh(work / "out"), [word for setting in _BRIEFLY for word in ("--set", setting)]
    process(work, *OURS, "run", "ckd", "--cdm", hospital(work, 3000), "--out", trained, *overrides)
    arguments = trained / "models/proq-bert-paper", hospital(work, 10_000, 1), fresh(work / "labels")
    (ours, mine), (theirs, stock) = (call(work, risks, *arguments, side) for side in ("ours", "stock"))
    gap = max(abs(one - other) for one, other in zip(mine["risks"], stock["risks"], strict=True))
    report(f"Scoring {len(mine['risks']):,} people at 2 layers x 64", ours, theirs, f"risks equal to {gap:.0e}")


def risks(model: str, cdm: str, out: str, side: str) -> dict:
    """Ours also tokenizes on the clock. Stock is given its sequences ready, and in order."""
    import numpy as np
    import torch
    import transformers

    import omop_prognosis as op
    from omop_prognosis.testing import timelines_of

    bundle = op.load_model(model)
    labels, fitted = op.cohort(bundle.study, cdm, out), bundle.fitted
    cutoffs = dict(zip(labels["person_id"], labels["cutoff_time"], strict=True))
    with timelines_of(cdm, cutoffs, bundle.manifest.lookback) as timelines:
        if side == "ours":
            began = time.perf_counter()
            found = fitted.predict(timelines)[:, -1]
            return {"seconds": time.perf_counter() - began, "risks": found.tolist()}
        sequences = fitted.tokenizer.dataset(timelines)
    order = np.argsort(sequences["length"][:], kind="stable")
    sequences = sequences.select_columns(["input_ids"]).select(order).flatten_indices(keep_in_memory=True)
    trainer = transformers.Trainer(
        transformers.BertForSequenceClassification.from_pretrained(model, use_kernels=False),
        transformers.TrainingArguments(fresh(Path("checkpoints")), per_device_eval_batch_size=32, report_to="none"),
        transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(model)),
    )
    began = time.perf_counter()
    logits = trainer.predict(sequences).predictions
    seconds, found = time.perf_counter() - began, fitted.heads[0].log_risks(torch.tensor(logits)).exp()[:, -1]
    return {"seconds": seconds, "risks": found[np.argsort(order)].tolist()}
