"""What an ATLAS definition may hold, and whether it looks ahead. Both go by lists of what is known to be safe."""

from collections.abc import Iterator
from typing import Any

from omop_prognosis import UserError

Part = dict[str, Any]
_RECORD = "CodesetId First OccurrenceStartDate Age Gender DateAdjustment CorrelatedCriteria"
_IN_A_VISIT = f"{_RECORD} VisitType VisitTypeCS"
_ERA = "CodesetId First EraStartDate EraEndDate EraLength OccurrenceCount Gender DateAdjustment CorrelatedCriteria"


def _typed(kind: str) -> str:
    return f"{kind}Type {kind}TypeCS {kind}TypeExclude {kind}SourceConcept"


# ohdsi-circepy passes over any other attribute without a word.
CARRIED_OUT = {
    domain: frozenset(names.split())
    for domain, names in {
        "ConditionOccurrence": f"{_IN_A_VISIT} {_typed('Condition')} OccurrenceEndDate ConditionStatus",
        "DrugExposure": f"{_IN_A_VISIT} {_typed('Drug')} OccurrenceEndDate RouteConcept Refills Quantity DaysSupply",
        "ProcedureOccurrence": f"{_IN_A_VISIT} {_typed('Procedure')} Modifier Quantity",
        "DeviceExposure": f"{_IN_A_VISIT} {_typed('Device')} OccurrenceEndDate Quantity",
        "Measurement": f"{_IN_A_VISIT} {_typed('Measurement')} Operator ValueAsNumber ValueAsConcept Unit RangeLow "
        "RangeHigh RangeLowRatio RangeHighRatio Abnormal",
        "Observation": f"{_IN_A_VISIT} {_typed('Observation')} ValueAsNumber ValueAsConcept Unit Qualifier",
        "VisitOccurrence": f"{_RECORD} {_typed('Visit')} OccurrenceEndDate VisitLength",
        "VisitDetail": "CodesetId First Age Gender DateAdjustment CorrelatedCriteria VisitDetailStartDate "
        "VisitDetailEndDate VisitDetailLength",
        "Death": f"CodesetId OccurrenceStartDate Age Gender DateAdjustment CorrelatedCriteria {_typed('Death')}",
        "ObservationPeriod": "First PeriodStartDate PeriodEndDate UserDefinedPeriod DateAdjustment CorrelatedCriteria",
        "ConditionEra": _ERA,
        "DrugEra": f"{_ERA} GapDays",
    }.items()
}
_DEFINITION = (
    "ConceptSets PrimaryCriteria AdditionalCriteria QualifiedLimit ExpressionLimit InclusionRules EndStrategy "
    "CensoringCriteria CollapseSettings CensorWindow cdmVersionRange Title"
)
_GROUP = "Type Count CriteriaList DemographicCriteriaList Groups"
_CORRELATED = "Criteria StartWindow EndWindow Occurrence RestrictVisit IgnoreObservationPeriod"
_DEMOGRAPHIC = "Age Gender Race Ethnicity OccurrenceStartDate OccurrenceEndDate"
_KNOWN_AT_THE_START = frozenset(
    f"{_IN_A_VISIT} Race Ethnicity ConditionStatus RouteConcept Refills Quantity DaysSupply Modifier Operator Unit "
    "ValueAsNumber ValueAsConcept RangeLow RangeHigh RangeLowRatio RangeHighRatio Abnormal Qualifier EraStartDate "
    "VisitDetailStartDate PeriodStartDate UserDefinedPeriod".split()
    + " ".join(
        map(_typed, ("Condition", "Drug", "Procedure", "Device", "Measurement", "Observation", "Visit", "Death"))
    ).split()
)


def in_use(part: Part | None) -> Part:
    """Without the attributes that ATLAS writes although they are unset. Concept set 0 is in use."""
    return {key: value for key, value in (part or {}).items() if value is not False and value not in (None, "", [], {})}


def parts_of(definition: Part) -> Iterator[tuple[str, Part]]:
    """Every criterion, group and rule, however deep, with its kind. A criterion comes as `{domain: attributes}`."""
    for criterion in (*definition["PrimaryCriteria"]["CriteriaList"], *(definition.get("CensoringCriteria") or ())):
        yield from _criterion(criterion)
    rules = [rule.get("expression") for rule in definition.get("InclusionRules") or ()]
    for group in (definition.get("AdditionalCriteria"), *rules):
        yield from _group(group)


def _criterion(criterion: Part) -> Iterator[tuple[str, Part]]:
    yield "criterion", criterion
    for attributes in criterion.values():
        yield from _group((attributes or {}).get("CorrelatedCriteria"))


def _group(group: Part | None) -> Iterator[tuple[str, Part]]:
    if group:
        yield "group", group
        yield from (("demographic", part) for part in group.get("DemographicCriteriaList") or ())
        for correlated in group.get("CriteriaList") or ():
            yield "correlated", correlated
            yield from _criterion(correlated["Criteria"])
        for inner in group.get("Groups") or ():
            yield from _group(inner)


def require_carried_out(definition: Part) -> None:
    """Refuse, by name, anything that is not known to take effect."""
    listed = {"group": _GROUP, "correlated": _CORRELATED, "demographic": _DEMOGRAPHIC}
    unknown = set(in_use(definition)) - set(_DEFINITION.split())
    unknown |= set(in_use(definition["PrimaryCriteria"])) - {
        "CriteriaList",
        "ObservationWindow",
        "PrimaryCriteriaLimit",
    }
    for kind, part in parts_of(definition):
        if kind != "criterion":
            unknown |= set(in_use(part)) - set(listed[kind].split())
            continue
        for domain, attributes in part.items():
            used, known = set(in_use(attributes)), CARRIED_OUT.get(domain)
            if "UserDefinedPeriod" in used and known:
                known -= {"PeriodStartDate", "PeriodEndDate"}
            unknown |= {domain} if known is None else {f"{domain}.{name}" for name in used - known}
    if unknown:
        raise UserError(
            f"This ATLAS definition uses {', '.join(sorted(unknown))}, which is not carried out here. Generate the "
            "cohort in ATLAS, and use `cohort-table`."
        )


def looks_ahead(definition: Part) -> bool:
    """True unless every part is of a form that is known to need nothing after the day of entry."""
    primary = definition["PrimaryCriteria"]
    limits = [primary.get("PrimaryCriteriaLimit"), definition.get("QualifiedLimit"), definition.get("ExpressionLimit")]
    limits = [(limit or {}).get("Type", "All") for limit in limits]
    # A later exposure can bridge two eras, and so undo an entry, unless only the first entry counts.
    by_eras = set(in_use(definition.get("EndStrategy"))) - {"DateOffset"} and "First" not in (limits[0], limits[2])
    if by_eras or set(limits) - {"First", "All"} or (primary.get("ObservationWindow") or {}).get("PostDays"):
        return True
    return not all(_is_safe(kind, part) for kind, part in parts_of(definition))


def _is_safe(kind: str, part: Part) -> bool:
    if kind == "correlated":
        end_window = part.get("EndWindow")
        return _ends_by_the_index(part.get("StartWindow"), False) and (
            not end_window or _ends_by_the_index(end_window, True)
        )
    attributes = [] if kind == "group" else [part] if kind == "demographic" else part.values()
    return all(_is_known_at_the_start(in_use(one)) for one in attributes)


def _ends_by_the_index(window: Part | None, of_the_events_end: bool) -> bool:
    if not window or window.get("UseIndexEnd"):
        return False
    if of_the_events_end if window.get("UseEventEnd") is None else window["UseEventEnd"]:
        return False
    end = window.get("End") or {}
    return end.get("Days") == 0 or (end.get("Coeff") == -1 and (end.get("Days") or 0) >= 0 and "Days" in end)


def _is_known_at_the_start(attributes: Part) -> bool:
    moved, period = attributes.get("DateAdjustment", {}), attributes.get("UserDefinedPeriod", {})
    return (
        set(attributes) <= _KNOWN_AT_THE_START
        and moved.get("StartWith", "START_DATE") == "START_DATE"
        and moved.get("StartOffset", 0) >= 0
        and period.get("EndDate") in (None, period.get("StartDate"))
    )
