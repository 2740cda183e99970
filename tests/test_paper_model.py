import runpy
import sys

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel

import omop_prognosis as op
from cdms import EGFR, HEMOGLOBIN, UACR, Clinic, exact, study
from conftest import ROOT
from omop_prognosis.training import IGNORED
from omop_prognosis_proq_bert.paper_objective import LabValues
from omop_prognosis_proq_bert.paper_start import start_structured
from omop_prognosis_proq_bert.paper_tokens import AGES, ProqTokenizer
from omop_prognosis_proq_bert.vocabulary import GENDERS, QUANTILES

LABS = ["LAB:1", "LAB:2"]


@pytest.fixture
def tokenizer():
    tokens = [*GENDERS, *AGES, "[LAB]", *QUANTILES, *LABS]
    return ProqTokenizer(state={"tokens": tokens, "edges": {lab: list(range(9)) for lab in LABS}})


def record(tokenizer, *results):
    events = [token for lab, decile in results for token in ("[LAB]", LABS[lab], QUANTILES[decile])]
    return tokenizer.ids_of(["[CLS]", "[MALE]", "[SEP]", "[AGE_60]", *events])


@pytest.mark.parametrize(("layers", "heads", "hidden"), [(2, 2, 32), (2, 2, 64), (3, 4, 128)])
def test_before_any_training_a_stock_bert_tells_whose_decile_is_whose(tokenizer, layers, heads, hidden):
    torch.manual_seed(0)
    bert = BertModel(
        BertConfig(
            vocab_size=len(tokenizer),
            num_hidden_layers=layers,
            num_attention_heads=heads,
            hidden_size=hidden,
            intermediate_size=4 * hidden,
        )
    ).eval()
    start_structured(bert, tokenizer)
    random = np.random.default_rng(0)
    deciles = random.integers(10, size=(100, 2))
    ids = np.stack([record(tokenizer, *random.permutation(list(enumerate(pair)))) for pair in deciles])
    first = bert(torch.from_numpy(ids)).last_hidden_state[:, 0].detach().numpy()
    assert min(np.corrcoef(first[:, lab], deciles[:, lab])[0, 1] for lab in range(2)) > 0.85


def test_the_labels_are_the_latest_decile_in_a_stretch_and_the_mean_after_it(tokenizer):
    deciles = np.random.default_rng(0).integers(10, size=100)
    whole = record(tokenizer, *((0, decile) for decile in deciles))
    collator, rows = LabValues().collator(tokenizer), [{"input_ids": whole}] * 20
    batch = collator(rows)
    assert torch.equal(batch["labels"], collator(rows)["labels"])  # or early stopping would follow noise
    assert len(batch["input_ids"].unique(dim=0)) > 1
    for ids, (labels,) in zip(batch["input_ids"].numpy(), batch["labels"].numpy(), strict=True):
        end = whole.tobytes().index(ids[2:].astype(whole.dtype).tobytes()) // whole.itemsize + len(ids) - 2
        seen, later = deciles[: (end - 4) // 3], deciles[(end - 3) // 3 :]
        assert labels[0] == pytest.approx((seen[-1] - 4.5) / 3)
        assert labels[1] == IGNORED
        assert labels[24] == pytest.approx((later.mean() - 4.5) / 3 if len(later) else IGNORED, abs=1e-6)


def test_the_papers_protocol_keeps_masked_tokens():
    assert op.load_study("ckd-paper").model("proq-bert-paper").pretraining == "masked-tokens"


@pytest.fixture
def cdm(tmp_path):
    """Everyone has the same codes. Only the newest eGFR bears on the risk, and the other labs are noise."""
    clinic = Clinic(1000, effect=1.5)
    clinic.lab(EGFR, clinic.random.permutation(clinic.egfr), days=-200)
    for concept, typical in {424242: 1.5, HEMOGLOBIN: 12, UACR: 100}.items():
        for _ in range(2):
            values = typical * clinic.random.uniform(0.7, 1.3, 1000)
            clinic.lab(concept, values, days=-clinic.random.integers(1, 6, 1000))
    return clinic.write(tmp_path / "cdm")


@pytest.mark.slow
def test_it_learns_from_the_value_of_one_lab_among_others(cdm, tmp_path):
    options = {"proq-bert-paper": {"size": "laptop"}}
    plan = study(models=["proq-bert-paper", "last-egfr"], options=options, split={"test": 0.3})
    scores = exact(op.run(plan, cdm, tmp_path / "run"), "roc_auc").droplevel("horizon")
    assert scores["proq-bert-paper"] > max(0.75, scores["last-egfr"] - 0.05), scores


@pytest.mark.slow
def test_the_example_scripts_learn_it_too(cdm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    op.tokenize(study(split={"test": 0.3}), cdm, "tokens")
    for script, arguments in (("pretrain", "tokens encoder"), ("finetune", "tokens encoder model 365")):
        monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
        runpy.run_path(str(ROOT / f"examples/{script}.py"))
    op.bundle_checkpoint("model", "tokens", cdm, "run")
    assert exact(op.Run(tmp_path / "run"), "roc_auc").item() > 0.72
