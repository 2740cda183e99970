"""Cohorts and outcomes for any disease: events that a study file describes, OHDSI cohorts, and death."""

from omop_prognosis import hookimpl


@hookimpl
def register_cohorts() -> dict[str, str]:
    return {
        "event": f"{__name__}.event_studies:EventCohort",
        "cohort-table": f"{__name__}.tables:TableCohort",
        "atlas": f"{__name__}.atlas:AtlasCohort",
        "everyone": f"{__name__}.everyone:Everyone",
    }


@hookimpl
def register_outcomes() -> dict[str, str]:
    return {
        "event": f"{__name__}.event_studies:EventOutcome",
        "death": f"{__name__}.tables:Death",
        "cohort-table": f"{__name__}.tables:TableOutcome",
        "atlas": f"{__name__}.atlas:AtlasOutcome",
        "none": f"{__name__}.everyone:NoOutcome",
    }
