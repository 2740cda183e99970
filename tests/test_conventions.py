"""The habits of real databases, a made-up patient for each. Expected days are counted by hand from the rules."""

import json
from datetime import date, timedelta

import pandas as pd
import pytest

import omop_prognosis as op
from conftest import ROOT, shared
from omop_prognosis.testing import TinyCdm, check_cohort, timelines_of
from test_atlas import BEFORE, FAILURE, STAY, cohort, definition, entries, having

ESRD, STAGE_5, TRANSPLANT, ON_DIALYSIS, HEMODIALYSIS = 193782, 443611, 4322471, 4019967, 4120120
OUTPATIENT, EMERGENCY, ICU, HOSPITAL, DIED, STILL_PATIENT = 9202, 9203, 32037, 38004515, 4216643, 32220
HISTORY, FAMILY_HISTORY, LOCAL_VISIT = 1340204, 4167217, 2000000001
LAST = 2000


def day(number, clock=""):
    """Days from the index of the kidney patients."""
    return f"{date(2015, 4, 11) + timedelta(number)} {clock}".strip()


class Patient:
    """Adds rows for one person, who by default is observed to day LAST."""

    def __init__(self, cdm, person):
        self.cdm, self.id = cdm.person(person, observed=(day(-400), day(LAST))), person

    def __getattr__(self, name):
        def add(*arguments, **columns):
            getattr(self.cdm, name)(self.id, *arguments, **columns)
            return self

        return add

    def record(self, table, concept, when, **columns):
        self.cdm.record(table, self.id, concept, when, **columns)
        return self

    def result(self, concept, when, value, **columns):
        return self.record("measurement", concept, when, value_as_number=value, unit_concept_id=720870, **columns)

    def low(self):
        return self.lab("egfr", day(-100), 50).lab("egfr", day(0), 45)

    def periods(self, *spans):
        rows = self.cdm.tables["observation_period"]
        own = rows.pop()
        dates = [[day(at) if isinstance(at, int) else at for at in span] for span in spans]
        rows += [own | {"observation_period_start_date": a, "observation_period_end_date": b} for a, b in dates]
        return self

    def sessions(self, days):
        for number in days:
            self.record("procedure_occurrence", HEMODIALYSIS, day(number))
        return self

    def observed(self, concept, when, value=None, **columns):
        return self.record("observation", concept, when, value_as_concept_id=value, **columns)

    def seen(self, *days):
        for number in days:
            self.visit(day(number), day(number), OUTPATIENT)
        return self

    def changed(self, **columns):
        self.cdm.tables["person"][-1] |= columns
        return self

    def admitted(self, end, **columns):
        self.visit(day(0, "08:00:00"), end, **columns)
        return self.record("measurement", 706163, day(0, "09:00:00"), value_as_concept_id=9191)


FOLLOWED, LEFT_OUT = (LAST, "censored"), None
KIDNEY = {
    "the last record": (lambda p: p.low().lab("egfr", day(LAST), 40), FOLLOWED),
    "periods that touch": (lambda p: p.low().periods((-400, 10), (11, 20), (21, 700)), (700, "censored")),
    "a period inside another": (lambda p: p.low().periods((-400, 700), (-5, 5), (600, 900)), (900, "censored")),
    "a day between periods": (lambda p: p.low().periods((-400, 10), (12, 700)), (10, "censored")),
    "a placeholder end": (lambda p: p.low().periods((-400, "9999-12-31")), FOLLOWED),
    "a placeholder among the records": (lambda p: p.low().condition(5, "2099-12-31"), FOLLOWED),
    "visits that outlast a period": (
        lambda p: p.low().periods((-400, 10)).visit(day(10), day(15)).visit(day(15), day(19)).visit(day(20), day(30)),
        (19, "censored"),
    ),
    "a visit from before the period": (
        lambda p: p.low().periods((-400, 10)).visit(day(-500), day(90), OUTPATIENT),
        (10, "censored"),
    ),
    "death 7 days after the period": (lambda p: p.low().periods((-400, 10)).death(day(17, "23:00")), (17, "competing")),
    "death 8 days after the period": (lambda p: p.low().periods((-400, 10)).death(day(18)), (10, "censored")),
    "a false death": (lambda p: p.low().death(day(10)).seen(71, 72), FOLLOWED),
    "visits on day 60 and one later day": (lambda p: p.low().death(day(10)).seen(70, 71, 71), (10, "competing")),
    "a false death, and a true one": (lambda p: p.low().death(day(10)).seen(71, 72).death(day(99)), (99, "competing")),
    "a death disproved before the index": (lambda p: p.low().death(day(-200)).seen(-100, 0), FOLLOWED),
    "a death disproved only after the index": (lambda p: p.low().death(day(-200)).seen(-100, 1), LEFT_OUT),
    "a false death on the index day": (lambda p: p.low().death(day(0)).seen(100, 101), LEFT_OUT),
    "a placeholder for a death": (lambda p: p.low().death("1900-01-01").death("2099-12-31"), FOLLOWED),
    "a discharge as dead before the record": (
        lambda p: p.low().visit(day(5), day(9), discharged_to_concept_id=DIED).death(day(20)),
        (9, "competing"),
    ),
    "a result dated before birth": (lambda p: p.low().lab("egfr", "1900-01-01", 50), FOLLOWED),
    "a clock on a dummy day": (
        lambda p: p.lab("egfr", day(-100), 50).cdm.add(
            "measurement",
            person_id=p.id,
            measurement_concept_id=1619025,
            measurement_date=day(0),
            measurement_datetime="1970-01-01 09:30:00",
            value_as_number=45,
        ),
        FOLLOWED,
    ),
    "a birth_datetime in another year": (lambda p: p.low().changed(birth_datetime="2010-01-01 00:00:00"), FOLLOWED),
    "sex as All of Us has it": (
        lambda p: (
            p.changed(gender_concept_id=1585841, sex_at_birth_concept_id=45878463)
            .lab("creatinine", day(-100), 1.5)
            .lab("creatinine", day(0), 1.5)
        ),
        FOLLOWED,
    ),
    "an operator against its text": (
        lambda p: p.low().lab("egfr", day(-50), 60, operator_concept_id=4172704, value_source_value="<60"),
        FOLLOWED,
    ),
    "paired eGFRs": (
        lambda p: [p.result(3049187, day(at), 56).result(3053283, day(at), 68) for at in (-100, 0)],
        FOLLOWED,
    ),
    "a Black eGFR beside an unusable one": (
        lambda p: [p.result(3049187, day(at), None).result(3053283, day(at), 50) for at in (-100, 0)],
        FOLLOWED,
    ),
    "a SNOMED eGFR among the observations": (
        lambda p: p.result(44806420, day(-100), 50).observed(44790183, day(0), value_as_number=45),
        FOLLOWED,
    ),
    "low only in an emergency visit": (lambda p: p.low().visit(day(0, "22:00"), day(0, "23:00"), EMERGENCY), LEFT_OUT),
    "low on the day of discharge": (lambda p: p.low().visit(day(-105), day(-100, "08:00"), ICU), LEFT_OUT),
    "normal in hospital": (lambda p: p.low().visit(day(-51), day(-49)).lab("egfr", day(-50), 70), LEFT_OUT),
    "below 15 only in hospital": (
        lambda p: p.low().lab("egfr", day(100), 10).visit(day(199), day(201)).lab("egfr", day(200), 10),
        FOLLOWED,
    ),
    "a history of a transplant": (lambda p: p.low().observed(HISTORY, day(-9), TRANSPLANT), LEFT_OUT),
    "a later history of one": (lambda p: p.low().observed(HISTORY, day(50), TRANSPLANT), (50, "event")),
    "a family history of one": (lambda p: p.low().observed(FAMILY_HISTORY, day(-9), TRANSPLANT), FOLLOWED),
    "histories of dialysis": (
        lambda p: [p.low().observed(HISTORY, day(30 * n), HEMODIALYSIS) for n in range(5)],
        FOLLOWED,
    ),
    "on dialysis: no": (lambda p: p.low().observed(ON_DIALYSIS, day(50), 4188540), FOLLOWED),
    "preliminary": (lambda p: p.low().condition(ESRD, day(50), condition_status_concept_id=32899), FOLLOWED),
    "ruled out": (lambda p: p.low().condition(ESRD, day(50), condition_status_source_value="Ruled Out"), FOLLOWED),
    "stage 5": (lambda p: p.low().condition(STAGE_5, day(50)), (50, "event")),
    "gaps of 35 days in dialysis": (lambda p: p.low().sessions([10, 45, 80, 99, 100, 101]), (100, "event")),
    "a gap of 36 days": (lambda p: p.low().sessions([10, 46, 80, 100, 135]), FOLLOWED),
    "dialysis as a visit": (lambda p: p.low().visit(day(50), day(50), LOCAL_VISIT), (50, "event")),
    "a transplant among the measurements": (lambda p: p.low().result(TRANSPLANT, day(50), None), (50, "event")),
    "unlinked in a stay": (lambda p: p.low().visit(day(50), day(60)).condition(ESRD, day(52)), (60, "event")),
    "linked to no known visit": (
        lambda p: p.low().visit(day(50), day(60)).condition(ESRD, day(52), visit_occurrence_id=0),
        (60, "event"),
    ),
    "linked to a clinic during a stay": (
        lambda p: (
            p.low()
            .visit(day(50), day(60))
            .visit(day(52), day(52), OUTPATIENT, visit_occurrence_id=-1)
            .condition(ESRD, day(52), visit_occurrence_id=-1)
        ),
        (52, "event"),
    ),
    "in an overnight visit": (
        lambda p: p.low().visit(day(50), day(60), HOSPITAL).condition(ESRD, day(50)),
        (60, "event"),
    ),
    "in a long outpatient visit": (
        lambda p: p.low().visit(day(50), day(60), OUTPATIENT).condition(ESRD, day(50)),
        (50, "event"),
    ),
    "before a transfer": (
        lambda p: p.low().visit(day(50), day(55)).visit(day(55), day(60), ICU).condition(ESRD, day(50)),
        (60, "event"),
    ),
    "in a stay with no end": (lambda p: p.low().visit(day(50), None).seen(80).condition(ESRD, day(50)), (80, "event")),
    "in a stay that ends in 9999": (
        lambda p: p.low().visit(day(50), "9999-12-31").seen(80).condition(ESRD, day(50)),
        (80, "event"),
    ),
    "in a last stay with no end": (
        lambda p: p.low().periods((-400, 70)).visit(day(50), None).condition(ESRD, day(50)),
        (70, "event"),
    ),
    "in a stay that outlasts death": (
        lambda p: p.low().visit(day(50), day(61)).death(day(60)).condition(ESRD, day(50)),
        (60, "event"),
    ),
    "while still a patient": (
        lambda p: p.low().visit(day(50), day(60), visit_type_concept_id=STILL_PATIENT).condition(ESRD, day(50)),
        (60, "censored"),
    ),
}
OUT = day(10, "08:00:00")
COVID = {
    "death stamped after the discharge": (lambda p: p.admitted(OUT).death(day(10, "20:00:00")), (10, "event")),
    "death the day after": (lambda p: p.admitted(OUT).death(day(11, "02:00:00")), (10, "competing")),
    "discharged as dead": (lambda p: p.admitted(OUT, discharged_to_concept_id=DIED).death(day(14)), (10, "event")),
    "a transfer the next day": (
        lambda p: p.admitted(day(2, "08:00:00")).visit(day(3, "23:00:00"), OUT, ICU),
        (10, "competing"),
    ),
    "a readmission": (lambda p: p.admitted(day(2, "08:00:00")).visit(day(4, "01:00:00"), OUT), (2, "competing")),
    "out of hospital at the cutoff": (
        lambda p: p.admitted(day(0, "18:00:00")).visit(day(0, "22:00:00"), OUT),
        LEFT_OUT,
    ),
    "back by the cutoff": (lambda p: p.admitted(day(0, "18:00:00")).visit(day(0, "19:00:00"), OUT), (10, "competing")),
    "still a patient": (lambda p: p.admitted(OUT, visit_type_concept_id=STILL_PATIENT), (10, "censored")),
    "a period that ends at admission": (lambda p: p.admitted(OUT).periods((-400, 0)), (10, "competing")),
    "an old stay with no end": (lambda p: p.admitted(OUT).visit(day(-300), None), (10, "competing")),
    "no end, then the ICU": (lambda p: p.admitted(None).visit(day(3, "08:00:00"), OUT, ICU), (10, "competing")),
    "admitted at midnight": (lambda p: p.admitted(OUT).visit(day(-1, "00:00:00"), day(0, "08:00:00")), LEFT_OUT),
    "dialysis at midnight": (
        lambda p: p.admitted(OUT).record("procedure_occurrence", HEMODIALYSIS, day(0, "00:00:00")),
        (0.67, "event"),
    ),
    "dialysis billed at admission": (
        lambda p: p.admitted(OUT).record("procedure_occurrence", HEMODIALYSIS, day(0, "08:00:00")),
        (10, "event"),
    ),
    "a history of dialysis": (
        lambda p: p.admitted(OUT).observed(HISTORY, day(3, "09:00"), HEMODIALYSIS),
        (10, "competing"),
    ),
    "months of dialysis": (lambda p: p.admitted(OUT).sessions(range(-100, 0, 7)), LEFT_OUT),
    "stage 5": (lambda p: p.admitted(OUT).condition(STAGE_5, day(-9)), LEFT_OUT),
}
SITE = op.Site(local_codes={"dialysis_chronic_procedure": [LOCAL_VISIT]})


def cdm_of(cases, folder):
    cdm = TinyCdm()
    for person, (build, _) in enumerate(cases.values()):
        build(Patient(cdm, person))
    return cdm.write(folder)


def labels_by_case(study, cases, tmp_path):
    found = op.cohort(study, cdm_of(cases, tmp_path / "cdm"), tmp_path / "out", SITE)
    assert set(found["index_time"].dt.strftime("%F")) == {day(0)}
    labels = {row.person_id: (round(row.days, 2), row.status) for row in found.itertuples()}
    return {name: labels.get(person) for person, name in enumerate(cases)}


@pytest.mark.parametrize(("study", "cases"), [("ckd", KIDNEY), ("covid", COVID)])
def test_each_habit_gets_its_label(study, cases, tmp_path):
    assert labels_by_case(study, cases, tmp_path) == {name: wanted for name, (_, wanted) in cases.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("study", "cases"), [("ckd", KIDNEY), ("covid", COVID)])
def test_no_habit_makes_a_cohort_look_ahead(study, cases, tmp_path):
    assert len(check_cohort(op.load_study(study).cohort, cdm_of(cases, tmp_path))) > 10


def test_a_stored_study_keeps_the_rules_that_it_was_made_with(tmp_path):
    names = ["low only in an emergency visit", "stage 5", "gaps of 35 days in dialysis", "unlinked in a stay"]
    stored = op.load_study(ROOT / "tests/stored/1/study.toml")
    found = labels_by_case(stored, {name: KIDNEY[name] for name in names}, tmp_path)
    assert list(found.values()) == [FOLLOWED, FOLLOWED, FOLLOWED, (60, "event")]
    again = op.load_study(tmp_path / "out/study.toml")
    assert (again.design.format, again.cohort, again.outcome) == (4, stored.cohort, stored.outcome)


def test_the_outside_case_of_dialysis_as_a_visit(tmp_path):
    folder = shared("cases/inputs/dialysis-as-visit")
    found = op.cohort("ckd", folder / "cdm", tmp_path, folder / "site.toml").set_index("person_id")
    assert found.loc[2, ["days", "status"]].tolist() == [635, "event"]


def test_a_false_death_stands_until_the_visits_that_disprove_it(tmp_path):
    cdm = Patient(TinyCdm(), 1).low().death(day(10)).seen(71, 72).cdm
    with op.open_cdm(cdm.write(tmp_path)) as view:
        views = [view.until(int(pd.Timestamp(day(at, "23:59:59")).timestamp())) for at in (9, 71, 72)]
        assert [one.fetch(one.persons)["death"].notna().item() for one in views] == [False, True, False]


def test_a_history_counts_for_a_cohort_but_for_an_outcome_only_on_request(tmp_path):
    cdm = Patient(TinyCdm(), 1).observed(HISTORY, day(0), 317009)
    with op.open_cdm(cdm.condition(317009, day(1), condition_status_concept_id=4188893).cdm.write(tmp_path)) as view:
        outcomes = view.for_outcomes()
        queries = view.records("asthma"), outcomes.records("asthma"), outcomes.records("asthma", history=True)
        assert [len(view.fetch(query)) for query in queries] == [2, 0, 2]


def seen_by(cdm, folder, cutoffs):
    """For each person, the values of their events in order, or the concept of one that has none; and their visits."""

    def listed(timeline):
        events, concepts = timeline.events, timeline.codes["concept"].to_numpy()
        values = pd.Series(events.value).fillna(pd.Series(concepts[events.code]))
        return [
            (values[events.sample == at].tolist(), int((timeline.visits.sample == at).sum()))
            for at in range(len(timeline))
        ]

    with timelines_of(cdm.write(folder), cutoffs) as timelines:
        return next(timelines.map(listed)), next(timelines.at_last_record().map(listed))


def test_a_midnight_is_known_at_its_days_end_and_keeps_its_place(tmp_path):
    cdm = TinyCdm()
    for person in (1, 2):
        patient = Patient(cdm, person).visit(day(0, "00:00:00"), day(5))
        patient.lab("egfr", day(0, "00:00:00"), 50).lab("egfr", day(0, "06:00:00"), 40)
    found, whole = seen_by(cdm, tmp_path, {1: day(0, "12:00"), 2: day(0, "23:59:59")})
    assert found == whole == [([40], 0), ([50, 40], 1)]


def test_midnights_alone_give_the_timelines_of_dates_alone(tmp_path):
    def fingerprint(clock):
        patient = Patient(TinyCdm(), 1).visit(day(0, clock), day(3, clock)).condition(5, day(0, clock))
        cdm = patient.lab("egfr", day(1, clock), 50).cdm.write(tmp_path / f"at{len(clock)}")
        with timelines_of(cdm, {1: day(9)}) as timelines:
            return timelines.fingerprint()

    assert fingerprint("00:00:00") == fingerprint("")


def test_what_is_coded_at_discharge_is_seen_then_whatever_happens_the_next_day(tmp_path):
    cdm = TinyCdm()
    for person in (1, 2, 3):
        patient = Patient(cdm, person).visit(day(0, "08:00"), day(2, "10:00")).visit(day(3, "09:00"), day(5))
        patient.condition(1, day(0, "09:00")).observed(2, day(0, "08:00"))
        patient.record("procedure_occurrence", 3, day(0, "08:00")).record("procedure_occurrence", 4, day(0, "08:01"))
    found, _ = seen_by(cdm, tmp_path, {1: day(2, "09:59"), 2: day(2, "10:00"), 3: day(2, "23:59:59")})
    assert [sorted(events) for events, _ in found] == [[4], [1, 2, 3, 4], [1, 2, 3, 4]]


def test_atlas_definitions_follow_the_same_rules(tmp_path):
    cdm, heart_failure = TinyCdm(), 316139
    Patient(cdm, 1).visit(day(0), day(9)).condition(heart_failure, day(0))
    Patient(cdm, 2).condition(heart_failure, day(0), condition_status_concept_id=32899)
    Patient(cdm, 3).death(day(0)).seen(70, 71).changed(gender_concept_id=45880669)
    Patient(cdm, 4).visit(day(0), day(3), discharged_to_concept_id=DIED)
    diagnosis = "ConditionOccurrence", {"CodesetId": FAILURE}
    on_the_day = having(dict([diagnosis]), StartWindow=BEFORE | {"Start": {"Days": 0, "Coeff": -1}})
    admission = "VisitOccurrence", {"CodesetId": STAY, "CorrelatedCriteria": on_the_day}
    preliminary = "ConditionOccurrence", {"ConditionStatus": [{"CONCEPT_ID": 32899}]}
    men = "VisitOccurrence", {"Gender": [{"CONCEPT_ID": op.MALE}], "First": True}

    def outcome(*arguments):
        return op.Registry().build("outcome", {"use": "atlas", "definition": json.dumps(definition(*arguments))})

    with op.open_cdm(cdm.write(tmp_path)) as view:
        assert entries(cohort(*diagnosis), view) == entries(outcome(*diagnosis), view) == [(1, day(9))]
        assert (entries(cohort(*admission), view), entries(outcome(*admission), view)) == ([], [(1, day(0))])
        assert entries(cohort(*preliminary), view) == [(2, day(0))]
        assert entries(outcome("Death", {}), view) == [(4, day(3))]
        assert (3, day(70)) in entries(cohort(*men), view)


def test_check_counts_each_repair_and_opens_with_the_worst(tmp_path):
    folder = cdm_of(KIDNEY, tmp_path / "cdm")
    (folder / "labs_2019.csv").write_text("a,b\n")
    (folder / "care_site.csv").write_text("care_site_id\n")
    site = op.Site(local_codes={"dialysis_chronic_procedure": [LOCAL_VISIT], "dementia": [7], "ckd_stage_4": [8]})
    found = op.check("ckd", folder, site)

    def count(words):
        return sum(one["count"] for one in found["findings"] if words in one["finding"])

    wanted = {
        "joined to a period": 4,
        "placeholder end date": 1,
        "runs on to the end of a visit": 1,
        "runs on to a death": 1,
        "a false death": 5,
        "death: dropped: a placeholder": 1,
        "before birth": 2,
        "a discharge as dead": 1,
        "the date was used": 1,
        "year_of_birth was used": 1,
        "sex was read": 1,
        "operator contradicts": 1,
        "fallback result": 2,
        "read as a measurement": 1,
        "a history of an event": 7,
        "its answer is no": 1,
        "ruled-out": 2,
        "no usable end": 3,
        "still a patient": 1,
        "overnight visit": 1,
        "the same hospital stay": 3,
        "known only when": 9,
        "Deaths fall outside": 1,
        "egfr: used in a guessed unit": 1,
    }
    assert {words: count(words) for words in wanted} == wanted
    details = {one["detail"] for one in found["findings"]}
    assert details == {"", "labs_2019.csv", "dementia"}
    order = [
        (["labels", "inputs", "nothing"].index(one["threat"]), -one["count"] / one["total"])
        for one in found["findings"]
    ]
    assert order == sorted(order)
    assert all(one["remedy"] for one in found["findings"])
    assert found["concept_sets"]["dialysis_chronic_procedure"] == 1
    assert not {"sars_cov_2_naat", "fio2", "asthma"} & set(found["concept_sets"])
