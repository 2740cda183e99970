"""Sequence models as ordinary Hugging Face models: embeddings, the Auto classes, and users' own `Trainer` scripts."""

import json
import runpy
import shutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

import omop_prognosis as op
from cdms import MARKER, UNTAUGHT, marked_clinic, report_of, study
from conftest import ROOT, made_once
from omop_prognosis.cli import app
from omop_prognosis.training import HazardsHead, PaddingCollator

HORIZONS, PEOPLE = [180, 365], 300
OPTIONS = {
    "proq-bert": UNTAUGHT["proq-bert"] | {"batch_size": PEOPLE},
    "cehr-bert": UNTAUGHT["cehr-bert"] | {"epochs": 2},
}
PLAN = {"models": list(OPTIONS), "options": OPTIONS, "horizons": HORIZONS, "split": {"test": 0.3}}
LOGGED = {"report_to": ["tensorboard"], "logging_steps": 4, "run_name": "/home/me/trial"}


def plan(**keys):
    return study(**PLAN | keys)


def cli(*arguments):
    app(list(map(str, arguments)), standalone_mode=False)


class SummaryWriter:
    """A stand-in, since TensorBoard is not among the test tools. It writes a line for each number."""

    def __init__(self, log_dir):
        self.path = Path(log_dir, "events")
        self.path.parent.mkdir(parents=True)

    def add_scalar(self, tag, value, step):
        with self.path.open("a") as file:
            print(tag, step, value, file=file)

    add_text = flush = close = lambda *_: None


def without_series_dropout(patch):
    """With that, and one batch to an epoch, no random draw tells two trainings of `proq-bert` apart."""
    patch.setattr(torch, "rand_like", torch.ones_like)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A CDM, a run of both models, and each one's rows. `proq-bert` starts from `encoder`, and `cehr-bert` logs."""

    def make(root):
        cdm = marked_clinic(PEOPLE).write(root / "cdm")
        keys = {
            "options.proq-bert.encoder": str(op.pretrain(plan(), cdm, root / "encoder")),
            "options.cehr-bert.training_arguments": LOGGED | {"lr_scheduler_type": "constant"},
            "options.proq-bert-paper.training_arguments.hub_token": "hf_key",  # of a model that is not fitted
        }
        with pytest.MonkeyPatch.context() as patch:
            without_series_dropout(patch)
            for name in ("tensorboard", "torch.utils.tensorboard"):
                patch.setitem(sys.modules, name, module := ModuleType(name))
                module.__spec__, module.SummaryWriter = ModuleSpec(name, None), SummaryWriter
            patch.setattr("transformers.integrations.integration_utils.is_tensorboard_available", lambda: True)
            op.run(plan(**keys), cdm, root / "run")
        for name in OPTIONS:
            op.tokenize(plan(), cdm, root / name, tokenizer=root / "run/models" / name)

    for name in OPTIONS:
        plan().model(name)  # as importing its plugin's networks does, this registers them
    return made_once("hugging_face", tmp_path_factory, make)


def rows_of(home, name, count=40):
    """The first rows, and their targets."""
    rows = op.Tokenized(home / name).dataset().to_list()[:count]
    return rows, HazardsHead(HORIZONS).targets(op.Labels.of(pd.DataFrame(rows)))


def shared_text(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "patients" not in path.relative_to(folder).parts)
    return b" ".join(path.read_bytes() for path in files)


def assert_read_by_output_layer(home, name, found):
    model = AutoModelForSequenceClassification.from_pretrained(home / "run/models" / name)
    rows = {row["person_id"]: row for row in rows_of(home, name, PEOPLE)[0]}
    wanted = model(**PaddingCollator()([rows[person] for person in found["person_id"]])).logits
    torch.testing.assert_close(model.classifier(torch.from_numpy(np.stack(found["embedding"]))), wanted)


def test_embeddings_are_what_the_output_layer_reads(home):
    found = op.embed(home / "run/models/cehr-bert", home / "cdm")
    assert found[["person_id", "cutoff_time"]].equals(op.Run(home / "run").labels[["person_id", "cutoff_time"]])
    assert_read_by_output_layer(home, "cehr-bert", found)


def test_an_encoders_embeddings_go_to_a_private_file(home, tmp_path):
    out = tmp_path / "vectors.parquet"
    cli("embed", home / "encoder", "--cdm", home / "cdm", "--out", out)
    assert out.stat().st_mode & 0o777 == 0o600 and list(tmp_path.iterdir()) == [out]
    found, (rows, _) = pd.read_parquet(out), rows_of(home, "proq-bert", 1)
    assert found.columns.tolist() == ["person_id", "cutoff_time", "embedding"]
    pooled = AutoModel.from_pretrained(home / "encoder")(**PaddingCollator()(rows)).pooler_output
    torch.testing.assert_close(torch.tensor(found["embedding"][0]), pooled[0])
    assert op.embed(home / "encoder", home / "cdm", out, as_of="1990-01-01").empty and pd.read_parquet(out).empty


def test_embeddings_are_of_those_whom_predict_scores_and_ignore_later_records(home, tmp_path):
    model = home / "run/models/proq-bert"
    later = marked_clinic(PEOPLE).condition(MARKER, days=5).write(tmp_path / "later")
    found, scored = op.embed(model, later, as_of="2017-01-01"), op.predict(model, later, as_of="2017-01-01").risks
    assert found["cutoff_time"].max() < pd.Timestamp("2017-01-02")
    assert set() < set(scored["person_id"]) <= set(found["person_id"])
    assert_read_by_output_layer(home, "proq-bert", found)


def test_embed_and_tokenize_refuse_what_they_cannot_use(home, tmp_path):
    cdm, equation = home / "cdm", ROOT / "tests/stored/3/models/last-egfr"
    with pytest.raises(op.UserError, match="last-egfr is not a sequence model, so it has no embeddings"):
        op.embed(equation, cdm)
    with pytest.raises(op.UserError, match="so it has no tokenizer"):
        op.tokenize(None, cdm, tmp_path / "tokens", tokenizer=equation)
    with pytest.raises(op.UserError, match="No tokenizer is named 'porq'"):
        op.tokenize(None, cdm, tmp_path / "tokens", tokenizer="porq")
    with pytest.raises(op.UserError, match=r"ends in \.parquet"):
        op.embed(home / "encoder", cdm, tmp_path / "vectors.csv")
    with pytest.raises(op.UserError, match="something other than embeddings"):
        op.embed(home / "encoder", cdm, cdm / "person.parquet")


@pytest.mark.slow
def test_tokenize_reads_records_with_a_bundles_own_labs(tmp_path):
    cdm = marked_clinic(200).lab(999, np.arange(200) % 9 + 1.0).write(tmp_path / "cdm")
    lab = {"unit": "mg/dL", "concepts": {"ids": [999]}, "plausible": [0, 100]}
    keys = {"labs.marker": lab, "options.proq-bert.pretrain_epochs": 0}
    encoder = op.pretrain(plan(**keys), cdm, tmp_path / "encoder")
    marker, state = AutoTokenizer.from_pretrained(encoder).get_vocab()["LAB:marker"], "event_tokenizer.json"
    for name, other in (("everyone", None), ("another split", plan(seed=1))):
        tokens = op.tokenize(other, cdm, tmp_path / name, tokenizer=str(encoder))
        assert (tokens.tokenizer_folder / state).read_text() == (encoder / state).read_text()
        rows = tokens.dataset().to_pandas()
        assert all(marker in ids for ids in rows["input_ids"])
        assert str(tmp_path).encode() not in shared_text(tokens.path)
    seen = pd.read_parquet(encoder / "patients/pretraining.parquet")["person_id"]
    assert not rows.query("split == 'test'")["person_id"].isin(seen).any()

    local = op.pretrain(
        plan(**{"options.proq-bert.pretrain_epochs": 0}), cdm, tmp_path / "local", op.Site(labs={"marker": lab})
    )
    with pytest.raises(op.UserError, match="needs a lab 'marker'"):
        op.tokenize(None, cdm, tmp_path / "no site", tokenizer=local)
    with pytest.raises(op.UserError, match="needs a lab 'marker'"):
        op.embed(local, cdm)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_auto_classes_take_a_collated_batch_and_give_hidden_states(home, name):
    folder, batch = home / "run/models" / name, PaddingCollator()(rows_of(home, name)[0])
    base, report = AutoModel.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    last = base(**batch).last_hidden_state
    assert last.shape == (*batch["input_ids"].shape, 16)
    for kind in (AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification):
        model = kind.from_pretrained(folder)
        outputs = model(**batch, output_hidden_states=True, return_dict=True)
        assert len(outputs.hidden_states) == 2
        torch.testing.assert_close(outputs.hidden_states[-1], last)
        torch.testing.assert_close(outputs[0], model(**batch, return_dict=False)[0])
    risks = HazardsHead(HORIZONS).log_risks(outputs.logits).exp().detach().double().numpy()
    people = [row["person_id"] for row in rows_of(home, name)[0]]
    wanted = op.Run(home / "run").predictions.query("model == @name and horizon == 365").set_index("person_id")["risk"]
    np.testing.assert_allclose(op.load_model(folder).calibrated(risks)[:, 1], wanted[people], atol=1e-4)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_stock_trainer_gets_the_loss_of_hazards(home, name, tmp_path):
    rows, targets = rows_of(home, name)
    model = AutoModelForSequenceClassification.from_pretrained(home / "run/models" / name)
    batch = PaddingCollator()(rows)
    wanted = HazardsHead(HORIZONS).loss(model(**batch).logits, torch.from_numpy(targets)).item()
    labelled = op.Tokenized(home / name).dataset().select(range(len(rows))).add_column("labels", list(targets))
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    found = transformers.Trainer(model, arguments, PaddingCollator()).evaluate(labelled)
    assert found["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(op.UserError, match="logits are hazards"):
        model(**batch, labels=torch.zeros(len(rows), dtype=torch.long))
    model.config.id2label = dict(enumerate("abcd"))
    outputs = model(**batch, labels=torch.zeros(len(rows), dtype=torch.long))
    torch.testing.assert_close(outputs.loss, -outputs.logits.log_softmax(dim=1)[:, 0].mean())


def test_training_arguments_reach_the_trainer_and_logs_outlast_the_run(home):
    logs, bundle = home / "run/patients/logs/cehr-bert", op.load_model(home / "run/models/cehr-bert")
    assert sorted(path.name for path in logs.iterdir()) == ["fine-tuning", "pre-training"]
    events = pd.read_csv(logs / "fine-tuning/events", sep=" ", names=["tag", "step", "value"]).set_index(
        ["tag", "step"]
    )
    assert events.loc["train/learning_rate", "value"].unique().tolist() == [0.01]
    losses, first_epoch = events.loc["train/loss", "value"], bundle.fitted.history[1]
    assert losses.index.tolist() == [4, 6, 8, 12]
    assert first_epoch["training_loss"] == pytest.approx((4 * losses[4] + 2 * losses[6]) / 6)


def test_only_the_arguments_that_bear_on_the_weights_are_shared(home):
    text = shared_text(home / "run")
    assert [word for word in ("/home/me", "hf_key", "tensorboard", str(home)) if word.encode() in text] == []
    stored = {name: op.load_model(home / "run/models" / name).study.design.options[name] for name in OPTIONS}
    assert stored["cehr-bert"]["training_arguments"] == {"lr_scheduler_type": "constant"}
    assert "training_arguments" not in stored["proq-bert"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"push_to_hub": True}, "`push_to_hub` cannot be set"),
        ({"hub_token": "hf_key"}, "`hub_token` cannot be set"),
        ({"output_dir": "elsewhere"}, "`output_dir` cannot be set"),
        ({"save_strategy": "no"}, "`save_strategy` cannot be set: resuming"),
        ({"num_train_epochs": 2}, "set the model's `epochs`"),
        ({"reprot_to": []}, "unknown key 'reprot_to'"),
        ({"report_to": "all"}, "'tensorboard' or 'mlflow'"),
        ({"report_to": "mlflow"}, "pip install mlflow"),
    ],
)
def test_other_training_arguments_are_refused_before_any_work(given, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(op.UserError, match=message) as refusal:
        op.run(plan(**{"options.proq-bert.training_arguments": given}), tmp_path / "no cdm", tmp_path / "run")
    assert "hf_key" not in str(refusal.value) and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_plain_trainer_script_gives_the_built_in_risks_and_a_whole_bundle(home, tmp_path, monkeypatch):
    without_series_dropout(monkeypatch)
    cdm, file = home / "cdm", tmp_path / "study.toml"
    file.write_text(plan().to_toml())
    monkeypatch.setattr(sys, "argv", ["", *map(str, (file, cdm, home / "encoder", tmp_path))])
    runpy.run_path(str(ROOT / "examples/own_trainer.py"))
    own, model = op.Run(tmp_path / "run"), tmp_path / "run/models/proq-bert"
    wanted = op.Run(home / "run").predictions.query("model == 'proq-bert'").reset_index(drop=True)
    pd.testing.assert_frame_equal(own.predictions, wanted, atol=1e-3)
    assert str(tmp_path).encode() not in shared_text(own.path) and not list(own.path.rglob("*.bin"))
    assert "own script" in report_of(own) and "own script" in (model / "README.md").read_text()
    assert "model.safetensors" in op.push(model, "ward/own", dry_run=True)

    developed = own.labels.query("split != 'test'")["person_id"]
    assert not op.validate(model, cdm, tmp_path / "validation").labels["person_id"].isin(developed).any()
    other = plan(models=["proq-bert"], horizons=[365], seed=1, **{"options.proq-bert.encoder": str(model)})
    tested = op.run(other, cdm, tmp_path / "other").labels.query("split == 'test'")["person_id"]
    assert len(tested) and not tested.isin(developed).any()


@pytest.mark.slow
def test_a_stock_bert_becomes_an_encoder_or_a_classifier_for_one_horizon(home, tmp_path):
    cdm = home / "cdm"
    tokens = op.tokenize(plan(), cdm, tmp_path / "tokens")
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(AutoTokenizer.from_pretrained(tokens.tokenizer_folder)), **size)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "masked")
    encoder = op.bundle_checkpoint(tmp_path / "masked", tokens, cdm, tmp_path / "encoder")
    assert (encoder.name, encoder.manifest.kind) == ("proq-bert-paper", "encoder")
    assert plan(**{"options.proq-bert-paper.encoder": str(tmp_path / "encoder")}).with_implied_options([encoder.name])

    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "binary")
    with pytest.raises(op.UserError, match="Name its own with --horizon"):
        op.bundle_checkpoint(tmp_path / "binary", tokens, cdm, tmp_path / "run")
    where = ["--tokens", tokens.path, "--cdm", cdm, "--out", tmp_path / "run"]
    cli("bundle-checkpoint", tmp_path / "binary", *where, "--horizon", 180)
    assert op.Run(tmp_path / "run").predictions["horizon"].tolist() == [180] * PEOPLE


def test_a_checkpoint_that_does_not_fit_is_refused(home, tmp_path):
    def refused(message, checkpoint=tmp_path / "copy", tokens=home / "proq-bert", cdm=home / "cdm", **more):
        with pytest.raises(op.UserError, match=message):
            op.bundle_checkpoint(checkpoint, tokens, cdm, tmp_path / "run", **more)
        assert not (tmp_path / "run").exists()

    copy = shutil.copytree(home / "run/models/proq-bert", tmp_path / "copy")
    refused("is not a checkpoint", checkpoint=tmp_path)
    refused("not the finished output of `tokenize STUDY`", tokens=home / "run")
    refused("another tokenizer", tokens=home / "cehr-bert")
    refused("not that of cehr-bert", model="cehr-bert")
    refused("not for day 90 alone", horizon=90)
    refused("other patients, labels or splits", cdm=marked_clinic(PEOPLE, seed=1).write(tmp_path / "other"))
    crossed = shutil.copytree(home / "proq-bert", tmp_path / "crossed")
    (crossed / "study.toml").write_text(plan(split={"use": "cv"}).to_toml())
    refused("cannot be cross-validated", tokens=crossed)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    refused("the two differ in bert.encoder.layer.1")
    (copy / "model.safetensors").write_text("cut short")
    refused("are damaged")
