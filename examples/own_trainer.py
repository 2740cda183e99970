"""Fine-tune `proq-bert` with a plain `Trainer`, as `run` does without landmarks and a teacher, and bundle it.

python examples/own_trainer.py STUDY CDM ENCODER OUT

ENCODER is from `omop-prognosis pretrain STUDY --model proq-bert`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, EarlyStoppingCallback, Trainer, set_seed

import omop_prognosis as op
import omop_prognosis_proq_bert.networks  # noqa: F401 (it registers the model with the Auto classes)
from omop_prognosis.training import AfterStep, HazardsHead, OneDeviceArguments, PaddingCollator, fit_linear_probe

study, cdm, encoder, out = op.load_study(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])
tokens = op.tokenize(study, cdm, out / "tokens", tokenizer=encoder)
samples, head = tokens.dataset(), HazardsHead(study.design.horizons)
outcomes = samples.select_columns(["days", "status", "split"]).to_pandas()
targets = head.targets(op.Labels.of(outcomes))
samples = samples.add_column("labels", list(targets))
followed = targets.any(axis=1)
rows = {split: np.flatnonzero(followed & (outcomes["split"] == split)) for split in ("train", "validation")}
train, validation = (samples.select(chosen, keep_in_memory=True) for chosen in rows.values())

set_seed(study.design.seed)
model = AutoModelForSequenceClassification.from_pretrained(
    encoder,
    id2label=dict(enumerate(head.names)),  # these names make its loss that of hazards
    use_kernels=False,  # or a GPU would call the hub
)
model.classifier.bias.data = torch.tensor(head.initial_bias(targets[rows["train"]]), dtype=torch.float32)
fit_linear_probe(model, head, train, validation)
plugin = study.model("proq-bert")
size = plugin.shape
arguments = OneDeviceArguments(
    out / "checkpoints",
    num_train_epochs=size.epochs,
    per_device_train_batch_size=size.batch_size,
    learning_rate=plugin.fine_tuning_rate(len(train)),
    weight_decay=0.01,
    warmup_steps=0.05,
    seed=study.design.seed,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    report_to="none",
)
trainer = Trainer(
    model,
    arguments,
    PaddingCollator(),
    train,
    validation,
    callbacks=[AfterStep(), EarlyStoppingCallback(size.patience)],  # the first runs the model's group lasso
)
trainer.train()
trainer.save_model()
print(op.bundle_checkpoint(out / "checkpoints", tokens, cdm, out / "run"))
