"""The methods, in prose, from what the run did."""

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import pandas as pd

from omop_prognosis.contract.models import Model
from omop_prognosis.disclosure.counts import about, is_enough
from omop_prognosis.evaluation.bootstrap import analysed
from omop_prognosis.labelling.attrition import Cause
from omop_prognosis.report.findings import Findings
from omop_prognosis.wording import format_days, format_risk, listed, on_days

_ROLES_OF_DEATH = {
    "event": "Death counted as the event.",
    "competing": "Death was a competing event, and so a non-case.",
    "censored": "Death censored follow-up.",
}
_EPONYMS = ("Cox", "Fine", "Weibull", "Poisson", "Bayes")
_CURVES = {"sigmoid": "a logistic curve", "isotonic": "isotonic regression"}


def _settings(options: Mapping[str, Any]) -> str:
    each = (f"{key} {f'({_settings(value)})' if isinstance(value, dict) else value}" for key, value in options.items())
    return ", ".join(text if len(text) < 120 else f"{text.split()[0]} as in study.toml" for text in each)


def settings(findings: Findings) -> pd.DataFrame:
    """The options of the cohort, the outcome and each model, which would not read as prose."""
    study = findings.study
    parts = [
        ("cohort", study.design.cohort["use"], study.cohort),
        ("outcome", study.design.outcome["use"], study.outcome),
    ]
    models = {bundle.name: bundle.model for bundle in findings.bundles}
    rows = [
        (part, name, _settings(plugin.resolved()) or "none")
        for part, name, plugin in (*parts, *(("model", name, model) for name, model in models.items()))
    ]
    return pd.DataFrame(rows, columns=["part", "name", "settings"])


def _one_of(causes: Sequence[str]) -> str:
    """A cause may have commas or an "or" of its own."""
    *others, last = causes
    if any("," in cause or " or " in cause for cause in causes):
        return f"{'; '.join(others)}; or {last}" if others else last
    return f"{', '.join(others)} or {last}" if others else last


def _joined(*parts: object) -> str:
    """The sentences among `parts`; a condition that failed leaves a false value."""
    return " ".join(part for part in parts if isinstance(part, str) and part)


def _accrual(labels: pd.DataFrame) -> str:
    """To the month where enough people share it, and else to the year."""
    months = pd.to_datetime(labels["index_time"], unit="s").dt.to_period("M")
    first, last = (
        month.strftime("%B %Y" if is_enough(labels["person_id"][months == month].nunique()) else "%Y")
        for month in (months.min(), months.max())
    )
    return f"Index dates ran from {first} to {last}." if first != last else f"Every index date was in {first}."


def _participants(findings: Findings) -> str:
    design, flow = findings.study.design, findings.attrition
    # The flow chart counts people, and a rule can take some of a person's samples without taking the person.
    whom = findings.counts[-1]
    rules = [step.rule for step, gone, _ in flow.to_numpy() if step.is_exclusion and (gone != "0" or whom == "samples")]
    entry = [step.rule for step in flow["step"] if not step.is_exclusion][-1]
    kept = findings.people[analysed(findings.outcomes, findings.horizon)]
    people, samples, remaining = len(set(kept)), len(kept), flow["remaining"].iloc[-1]
    several = f", with {about(samples)} samples between them" * bool(samples > people and is_enough(samples - people))
    left = f"{int(remaining):,}" if remaining.isdigit() else remaining
    return _joined(
        f"People entered the cohort on meeting this criterion: {entry}.",
        design.spacing and f"Only the first of a person's samples in each {format_days(design.spacing)} was used.",
        f"We excluded {whom} by {'these criteria' if len(rules) > 1 else 'one criterion'}: {'; '.join(rules)}."
        if rules
        else "No rule of exclusion removed anyone.",
        f"That left {left} patients{several}{f' at day {findings.horizon:g}' * (design.censored == 'drop')}.",
    )


def _outcome(findings: Findings) -> str:
    study, design, labels = findings.study, findings.study.design, findings.labels
    within = labels[labels["days"] <= findings.horizon]
    events, competing, censored = (
        sorted(set(within["cause"][within["status"] == status])) for status in ("event", "competing", "censored")
    )
    weighting = (
        "were dropped at that horizon"
        if design.censored == "drop"
        else "were allowed for by inverse probability of censoring weighting (IPCW), from the Kaplan-Meier curve"
    )
    return _joined(
        f"We predicted the risk of the outcome by {on_days(design.horizons)} after the index.",
        events and f"The events observed were {_one_of(events)}{', whichever came first' * (len(events) > 1)}.",
        _ROLES_OF_DEATH[study.outcome.death_is],
        (others := [cause for cause in competing if cause != Cause.DEATH])
        and f"Follow-up that ended in {_one_of(others)} counted as a competing event, and so as a non-case.",
        f"Patients whose follow-up was censored before a horizon, by {_one_of(censored)}, {weighting}."
        if censored
        else f"Nobody was censored by day {findings.horizon:g}.",
        findings.empty_sets
        and f"The outcome reads these concept sets, which match no usable record here: {listed(findings.empty_sets)}.",
    )


def _missing_data(findings: Findings) -> str:
    said: dict[str, dict[str, None]] = {}
    for bundle in findings.bundles:
        imputation = bundle.model.resolved().get("imputation")
        if bundle.fitted.required:
            sentence = "Patients who lacked a required input were not scored by {}."
        elif imputation == "none":
            sentence = "No values were imputed for {}."
        elif imputation:
            flags = ", with an indicator for each predictor that many lacked" * (imputation == "median")
            sentence = f"For {{}}, missing values were filled in by {imputation} imputation{flags}."
        else:
            continue
        said.setdefault(sentence, {})[bundle.name] = None
    most = findings.study.design.max_missing
    return _joined(
        most and f"Patients who lacked over {most:.0%} of the features were left out.",
        *(sentence.replace("{}", listed(names)) for sentence, names in said.items()),
    )


def _predictors(findings: Findings) -> str:
    lookbacks = sorted({one.lookback for one in findings.scores})
    pretrained = {bundle.name: None for bundle in findings.bundles if bundle.model.pretrains}
    readers: dict[str, list[str]] = {}
    for name, predictors in findings.predictors.items():
        readers.setdefault("; ".join(predictors), []).append(name)
    return _joined(
        *(f"The predictors of {listed(names)} were these: {predictors}." for predictors, names in readers.items()),
        f"To score a sample, a model saw records from the {' or '.join(map(format_days, lookbacks))} before its "
        "cutoff, earlier history where the feature set asks for it, and nothing after the cutoff.",
        pretrained
        and f"The training of {listed(pretrained)} could also read training patients' records of other dates.",
        "A record with no time of day, or stamped midnight, counted as known at the end of its day. A diagnosis of a "
        "hospital stay, and a procedure or observation stamped at admission, counted as known at discharge. Catalogue "
        "labs were converted to common units, and their impossible values set aside.",
    )


def _sites(ids: Iterable[int]) -> str:
    names = [str(site) for site in sorted(ids)]
    return f"care site{'s' * (len(names) > 1)} {listed(names)}"


def _division(findings: Findings) -> str:
    split, labels = findings.study.design.split, findings.labels
    if findings.is_validation:
        return _joined(
            "The models were developed on other patients of this database."
            if findings.is_development_database
            else "The models were developed beforehand.",
            "A random half of the patients refitted their calibration and thresholds, and the rest judged them."
            if findings.is_recalibration
            else "They were applied with nothing refitted.",
        )
    inner = f"{split.folds}-fold cross-validation, with all fitting and tuning inside each fold"
    aside = f"a validation set of about {split.validation:.0%}"
    at_random = (
        f"at random for {inner}, where models that stop early held back {aside}"
        if split.folds
        else f"at random into a test set of about {split.test:.0%}, {aside} and a training set"
    )
    how = f"Patients were divided {at_random}."
    if split.date:
        how = (
            f"Patients whose first cutoff was on or after {split.date.day} {split.date:%B %Y} were the test set. "
            f"Records and follow-up of the others were cut at that date, and gave a training set and {aside}."
        )
    elif (labels["split"] == "external").any():
        inside = labels[labels["split"] != "external"].drop_duplicates("person_id")["care_site_id"]
        unplaced = int(inside.isna().sum())
        beside = f", and {about(unplaced)} with no care site," * bool(unplaced)
        how = (
            f"Patients of {_sites(inside.dropna().unique())}{beside} were divided {at_random}. Those of the other care "
            "sites were the external set."
        )
    elif split.use == "site":
        how += " No other care site had patients, so there is no external set."
    return f"{how} Nothing, not even a calibration or a threshold, was tested on the patients that it was fitted to."


def _described(name: str, model: Model) -> str:
    """By the first sentence of its plugin's docstring, unless that speaks of code."""
    first = " ".join(re.split(r"\.\s|\.$|\n\n", (type(model).__doc__ or "").partition("Options:")[0])[0].split())
    if not first or "`" in first:
        return name
    is_name = first.startswith(_EPONYMS) or re.match(r"\S+[A-Z]", first)
    return f"{name}, {first if is_name else first[0].lower() + first[1:]}"


def _is_altered(model: Model) -> bool:
    """Whether an option with a default of its own has another value, so that its description may not hold."""
    defaults = {key: option.default for key, option in type(model).model_fields.items()}
    return any(getattr(model, key) != usual for key, usual in defaults.items() if isinstance(usual, str | int | float))


def _models(findings: Findings) -> str:
    models = {bundle.name: bundle.model for bundle in findings.bundles}
    *others, last = (_described(name, model) for name, model in models.items())
    altered = [name for name, model in models.items() if _is_altered(model)]
    revision = findings.bundles[0].revision
    return _joined(
        f"We evaluated {len(models)} models: {'; '.join(others)}; and {last}."
        if others
        else f"We evaluated one model: {last}.",
        altered and f"We departed from the usual form of {listed(altered)}, as Settings shows.",
        revision and f"{'They' if others else 'It'} came from {revision}.",
    )


def _calibration(findings: Findings) -> str:
    whose = "the recalibration half" if findings.is_recalibration else "development patients"
    said: dict[str, dict[str, None]] = {}
    for bundle in findings.bundles:
        is_calibrated = any(bundle.manifest.calibration.get(bundle.method, ()))
        earlier = bundle.manifest.recalibrated and not findings.is_recalibration
        source = "patients of an earlier validation" if earlier else whose
        how = f"were calibrated to {source} by {_CURVES[bundle.method]}" if is_calibrated else "were not recalibrated"
        said.setdefault(f"The risks from {{}} {how}.", {})[bundle.name] = None
        ranking = [day for day in bundle.horizons if not bundle.model.gives_probability(day)]
        early = [day for day, lacks in zip(bundle.horizons, bundle.lacks_events, strict=True) if lacks]
        for horizons, what in ((ranking, "only ranked patients"), (early, "gave no risk, for lack of events by then")):
            if horizons:
                said.setdefault(f"At {on_days(horizons)}, {{}} {what}.", {})[bundle.name] = None
    return _joined(
        *(sentence.replace("{}", listed(names)) for sentence, names in sorted(said.items(), reverse=True)),
        "A model's own threshold is the mean, over resamples of the patients held out for it, of the threshold with "
        "the greatest Youden index.",
    )


def _evaluation(findings: Findings) -> str:
    design = findings.study.design
    weighted = design.censored == "weight"
    return _joined(
        "We measured discrimination by the time-dependent ROC-AUC and PR-AUC at each horizon, and by the concordance "
        f"index of Wolbers et al. (Biostatistics 2014;15:526), truncated at the horizon{', with IPCW' * weighted}.",
        findings.outcomes.competing.any()
        and "In that index, a patient with a competing event ranks as never having the outcome.",
        "We assessed calibration by the ratio of observed to expected risk, the calibration intercept and slope, and a "
        "smooth curve from logistic regression on a restricted cubic spline of the predicted log odds with three "
        "knots, and overall accuracy by the Brier score.",
        f"Metrics have 95% percentile intervals from {design.resamples:,} bootstrap resamples of patients"
        f"{', re-estimating any censoring weights in each' * weighted}.",
        len(findings.results.differences) > 0
        and "Models were compared by paired differences on the patients that both scored, with no correction for "
        "multiple comparisons.",
    )


def _decisions(findings: Findings) -> str:
    rows = findings.results.thresholds
    if rows.empty:
        return ""
    days: dict[str, list[float]] = {}
    for horizon, found in rows.groupby("horizon"):
        days.setdefault(listed(map(format_risk, found["threshold"].unique())), []).append(horizon)
    references = [name for name in rows["reference"].unique() if name]
    return _joined(
        f"At thresholds of risk of {', and of '.join(f'{risks} by {on_days(own)}' for risks, own in days.items())}, we "
        "estimated the share of patients flagged, sensitivity, specificity, positive predictive value and net benefit"
        + ", on the patients that all the compared models scored" * bool(references)
        + ".",
        references and f"Reclassification was measured against {_one_of(references)}, apart for events and non-events.",
    )


def _stability(findings: Findings) -> str:
    if findings.stability is None:
        return ""
    return (
        f"To assess stability, we drew the random parts of the split and trained the models {len(findings.repeats)} "
        "times, with different seeds. We give the mean and range of each metric and, for patients who were held out "
        "more than once, the mean absolute difference between two of their risks. All other results are of the first "
        "time."
    )


def sentences(findings: Findings) -> dict[str, str]:
    """The methods, by topic."""
    return {
        "source": f"We analysed an OMOP database with omop-prognosis {version('omop-prognosis')}. "
        + _accrual(findings.labels),
        "participants": _participants(findings),
        "outcome": _outcome(findings),
        "predictors": _predictors(findings),
        "division": _division(findings),
        "models": _models(findings),
        "calibration": _calibration(findings),
        "missing": _missing_data(findings),
        "evaluation": _evaluation(findings),
        "decisions": _decisions(findings),
        "stability": _stability(findings),
    }


def paragraphs(said: Mapping[str, str]) -> dict[str, str]:
    """The `sentences` under the headings of a paper."""
    topics = {
        "Data and participants": ("source", "participants"),
        "Outcome": ("outcome",),
        "Predictors and missing data": ("predictors", "missing"),
        "Models": ("models", "division", "calibration"),
        "Statistical analysis": ("evaluation", "decisions", "stability"),
    }
    return {heading: _joined(*(said[topic] for topic in own)) for heading, own in topics.items()}
