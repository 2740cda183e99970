"""What was stored in each format still opens, and gives the risks that it gave then.

`stored/N` is a run folder of format N, less its report and `patients/`, from simulated patients. Never rewrite one.
As a script it needs no test tools, so that it can run on the lowest allowed libraries.
"""

import tempfile
from pathlib import Path

import pandas as pd

import omop_prognosis as op
from omop_prognosis.testing import TinyCdm

STORED = sorted(Path(__file__).with_name("stored").iterdir())


def risks_from(stored, folder):
    cdm = TinyCdm()
    for person, egfr in enumerate((55, 40, 22), 1):
        cdm.person(person, born=1940 + 10 * person, female=person == 2)
        for month in (1, 3, 6):
            day = f"2020-0{month}-10"
            cdm.visit(person, f"{day} 09:00:00", f"{day} 11:00:00", 9202).condition(person, 201826, day)
            cdm.lab(person, "egfr", day, egfr - month).lab(person, "creatinine", day, 6000 / egfr, None)
    return op.predict(stored, cdm.write(folder), site=stored / "site.toml").risks[
        ["person_id", "model", "horizon", "risk"]
    ]


def assert_old_risks(stored, folder):
    wanted = pd.read_csv(stored / "risks.csv")
    assert set(wanted["model"]) == set(op.load_study(stored / "study.toml").design.models)
    pd.testing.assert_frame_equal(risks_from(stored, folder), wanted, rtol=1e-4, check_dtype=False)


if __name__ == "__main__":
    for stored in STORED:
        with tempfile.TemporaryDirectory() as folder:
            assert_old_risks(stored, folder)
