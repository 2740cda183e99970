from omop_prognosis_aki import AcuteKidneyInjury

from omop_prognosis.testing import TinyCdm, check_cohort


def test_the_kdigo_rule(tmp_path):
    second_results = {
        1: ("2020-01-03 08:00", 1.2),  # up 0.3 in 48 hours
        2: ("2020-01-03 09:00", 1.2),  # an hour too slow
        3: ("2020-01-08 08:00", 1.35),  # 1.5 times in 7 days
        4: ("2020-01-09 08:00", 3.0),  # a day too slow
    }
    cdm = TinyCdm()
    for person, (when, value) in second_results.items():
        cdm.person(person).lab(person, "creatinine", "2020-01-01 08:00", 0.9).lab(person, "creatinine", when, value)

    samples = check_cohort(AcuteKidneyInjury(), cdm.write(tmp_path))

    assert samples["person_id"].tolist() == [1, 3]
