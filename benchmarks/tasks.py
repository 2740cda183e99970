"""The CKD paper's 15 tasks: one `run` of `proq-bert`, beside a stock fine-tuning for each."""

import csv
from dataclasses import replace
from pathlib import Path

from timing import OURS, call, duration, fresh, hospital, process, report

_LOOKBACKS, _HORIZONS = (180, 365, 730), (180, 365, 730, 1095, 1460)
_WHOLE = (730, 1460)  # the one stock task that is trained to the end; the others are timed on a few steps, and scaled
_BATCH, _EPOCHS, _STEPS_TIMED = 32, 3, 30
_STOCK_SIZE = "options.proq-bert-paper={size='laptop', pretrain_epochs=1}"


def tasks(work: Path) -> None:
    """Ours is the whole command, teacher and pre-training included. The baseline is its training steps alone."""
    source = ["ckd-paper", "--cdm", hospital(work, 20_000)]
    ours = process(work, *OURS, "run", *source, "--models", "proq-bert", "--out", fresh(work / "out"))
    with (work / "out/patients/metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if (row["split"], row["metric"]) == ("test", "roc_auc")]
    (auc,) = (row for row in rows if (float(row["lookback"]), float(row["horizon"])) == _WHOLE)
    process(work, *OURS, "pretrain", *source, "--set", _STOCK_SIZE, "--out", fresh(work / "encoder"))
    seconds = 0.0
    for lookback in _LOOKBACKS:
        process(work, *OURS, "tokenize", *source, "--set", f"lookbacks=[{lookback}]", "--out", fresh(work / "tokens"))
        theirs, stock = call(work, fine_tuned, work / "tokens", work / "encoder", lookback == _WHOLE[0])
        seconds += stock["for_all_horizons"]
    note = (
        "test ROC-AUC {:.3f} ({:.3f} to {:.3f})".format(*(float(auc[name]) for name in ("value", "low", "high")))
        + f" and {stock['roc_auc']:.3f} on the task that stock trains whole, in {duration(theirs.seconds)}"
    )
    report("15 CKD tasks, beside 15 stock fine-tunings (scaled)", ours, replace(theirs, seconds=seconds), note)


def fine_tuned(tokens: str, encoder: str, whole: bool) -> dict:
    """At the longest horizon."""
    import pyarrow as pa
    import transformers
    from datasets import Dataset
    from sklearn.metrics import roc_auc_score

    import omop_prognosis as op

    samples = op.Tokenized(Path(tokens)).dataset().data.table
    labels, split = op.Labels.of(samples.select(["days", "status"]).to_pandas()), samples["split"].to_numpy()

    def part(name: str, horizon: int) -> Dataset:
        table = samples.select(["input_ids"]).append_column("labels", pa.array(labels.case(horizon).astype(int)))
        return Dataset(table.filter(labels.known(horizon) & (split == name)))

    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(
        fresh(Path("checkpoints")),
        num_train_epochs=_EPOCHS,
        max_steps=-1 if whole else _STEPS_TIMED,
        per_device_train_batch_size=_BATCH,
        per_device_eval_batch_size=_BATCH,
        learning_rate=1e-3,
        warmup_steps=0.05,
        save_strategy="no",
        report_to="none",
    )
    network = transformers.BertForSequenceClassification.from_pretrained(encoder, num_labels=2)
    collator = transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(encoder))
    trainer = transformers.Trainer(network, arguments, collator, part("train", _WHOLE[1]))
    result = trainer.train()
    seconds, steps = result.metrics["train_runtime"], sum(len(part("train", day)) for day in _HORIZONS) / _BATCH
    found = {"seconds": seconds, "for_all_horizons": seconds / result.global_step * steps * _EPOCHS}
    if whole:
        test = trainer.predict(part("test", _WHOLE[1]))
        found["roc_auc"] = roc_auc_score(test.label_ids, test.predictions[:, 1] - test.predictions[:, 0])
    return found
