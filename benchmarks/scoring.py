"""`predict` from the CDM, beside stock `Trainer.predict` on sequences that are ready."""

import time
from dataclasses import replace
from pathlib import Path

from timing import OURS, call, fresh, hospital, process, report

_PATIENTS = 128_000  # of whom 100,000 enter the cohort
_TIMED = 8000
_BRIEFLY = [  # both are 2 layers x 64, and the weights do not matter
    "options.proq-bert={pretrain_epochs=0, epochs=1, landmarks=0, teacher=''}",
    "options.proq-bert-paper={size='laptop', pretrain_epochs=0, epochs=1, per_horizon=false}",
    "models=['proq-bert', 'proq-bert-paper']",
    "calibration=none",
    "resamples=20",
]


def predict(work: Path) -> None:
    cdm, trained = hospital(work, _PATIENTS), fresh(work / "out")
    overrides = [word for setting in _BRIEFLY for word in ("--set", setting)]
    process(work, *OURS, "run", "ckd", "--cdm", hospital(work, 3000), "--out", trained, *overrides)
    ours = {
        name: process(work, *OURS, "predict", trained / "models" / name, "--cdm", cdm, "--out", f"{name}.parquet")
        for name in ("proq-bert-paper", "proq-bert")
    }
    theirs, stock = call(work, stock_risks, trained / "models/proq-bert-paper", cdm, work / "proq-bert-paper.parquet")
    theirs, title = replace(theirs, seconds=theirs.seconds * stock["people"] / _TIMED), f"{stock['people']:,} people"
    note = f"the same network: risks equal to {stock['gap']:.0e}"
    report(f"`predict` with `proq-bert-paper`, {title}, beside stock (scaled)", ours["proq-bert-paper"], theirs, note)
    report(f"`predict` with `proq-bert`, {title}, beside the same", ours["proq-bert"], theirs, "the same size")


def stock_risks(model: str, cdm: str, predictions: str) -> dict:
    import pandas as pd
    import torch
    import transformers

    import omop_prognosis as op
    from omop_prognosis.testing import timelines_of

    ours = pd.read_parquet(predictions).query("horizon == horizon.max()")
    some, bundle = ours.head(_TIMED), op.load_model(model)
    cutoffs = dict(zip(some["person_id"], some["cutoff_time"], strict=True))
    with timelines_of(cdm, cutoffs, bundle.manifest.lookback) as timelines:
        sequences = bundle.fitted.tokenizer.dataset(timelines).select_columns(["input_ids"])
    trainer = transformers.Trainer(
        transformers.BertForSequenceClassification.from_pretrained(model),
        transformers.TrainingArguments(fresh(Path("checkpoints")), per_device_eval_batch_size=32, report_to="none"),
        transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(model)),
    )
    began = time.perf_counter()
    logits = trainer.predict(sequences).predictions
    seconds, risks = time.perf_counter() - began, bundle.fitted.heads[0].log_risks(torch.tensor(logits)).exp()
    return {"seconds": seconds, "people": len(ours), "gap": abs(risks[:, -1].numpy() - some["risk"]).max()}
