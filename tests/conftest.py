import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from filelock import FileLock

import omop_prognosis as op

os.environ["HF_HUB_DISABLE_XET"] = "1"
os.environ["HF_ENDPOINT"] = "http://127.0.0.1:9"  # so that a mistake reaches no real hub

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
TINY_BERT = {"size": "laptop", "layers": 1, "heads": 2, "hidden": 16, "pretrain_epochs": 1, "epochs": 1}
QUICK = {
    "horizons": [730, 1460],
    "resamples": 50,
    "features.max_codes": 20,
    "features.max_labs": 12,
    "options.proq-bert": TINY_BERT
    | {"epochs": 3, "learning_rate": 0.01, "landmarks": 2000}
    | {"pretraining_samples": 2000},
    "options.xgboost.landmarks": 2000,
    "options.xgboost-imputed.landmarks": 0,
    "options.proq-bert-paper": TINY_BERT | {"tokenizer": {"max_length": 48}},
    "options.cehr-bert": TINY_BERT | {"tokenizer": {"max_length": 32}, "epochs": 3, "learning_rate": 0.01},
}


def shared(path):
    if not (SHARED / path).exists():
        pytest.skip("the outside data are not here")
    return SHARED / path


def assert_expected_labels(found, case):
    wanted = pd.read_csv(shared(f"{case}.expected.csv")).query("status != 'excluded'")
    assert sorted(
        zip(found.person_id, found.index_time.dt.strftime("%F"), found.days.round(2), found.status, strict=True)
    ) == sorted(zip(wanted.person_id, wanted.index_date, wanted.days, wanted.status, strict=True))


def command(*arguments, fails=False, env=None, **options):
    """Runs the real command line."""
    done = subprocess.run(
        [sys.executable, "-m", "omop_prognosis", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | {key: str(value) for key, value in (env or {}).items()},
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert bool(done.returncode) == fails, done.stderr
    return done


def rewrite(source, target, change):
    """Copies a Parquet CDM, passing each table through `change(name, frame)`."""
    target.mkdir(parents=True)
    for path in source.glob("*.parquet"):
        change(path.stem, pd.read_parquet(path, dtype_backend="pyarrow")).to_parquet(target / path.name, index=False)
    return target


def made_once(name, tmp_path_factory, make):
    """A folder that `make` fills, and that all of pytest-xdist's workers share."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    with FileLock(f"{folder}.lock"):
        if not (done := Path(f"{folder}.done")).exists():
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            done.touch()
    return folder


@pytest.fixture(scope="session")
def hospital(tmp_path_factory):
    """A small hospital with enough events to train on: everyone of the first thousand, and later ones at high risk."""

    def make(root):
        truth = pd.read_parquet(op.simulate(8000, root / "whole") / "truth.parquet")
        kept = truth.query("person_id <= 1000 or kidney_failure_days < 1900 or covid_risk > 0.3")["person_id"]

        def thin(name, frame):
            key = "subject_id" if name == "cohort" else "person_id"
            return frame[frame[key].isin(kept)] if key in frame else frame

        rewrite(root / "whole", root / "cdm", thin)

    return made_once("hospital", tmp_path_factory, make) / "cdm"


@pytest.fixture(scope="session")
def partner(hospital, tmp_path_factory):
    """The same records under other ids, so that they pass for another hospital's."""
    return made_once("partner", tmp_path_factory, lambda folder: rewrite(hospital, folder, with_other_ids))


def with_other_ids(name, frame, offset=1_000_000):
    return frame.assign(**{key: frame[key] + offset for key in ("person_id", "subject_id") if key in frame})


@pytest.fixture(scope="session")
def every_model(hospital, tmp_path_factory):
    """One run of every registered model."""
    study = op.load_study("ckd", QUICK | {"models": op.Registry().names("model"), "split.test": 0.35})
    return op.Run(made_once("every_model", tmp_path_factory, lambda folder: op.run(study, hospital, folder)))


@pytest.fixture(scope="session")
def covid_run(hospital, tmp_path_factory):
    study = op.load_study(
        "covid", {"models": ["xgboost", "lasso"], "resamples": 50, "split.folds": 2, "split.development": [1, 2]}
    )
    return op.Run(made_once("covid_run", tmp_path_factory, lambda folder: op.run(study, hospital, folder)))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
