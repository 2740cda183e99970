"""Any OHDSI cohort as a study's cohort or outcome, and death."""

from omop_prognosis import hookimpl


@hookimpl
def register_cohorts() -> dict[str, str]:
    return {"cohort-table": f"{__name__}.tables:TableCohort", "atlas": f"{__name__}.atlas:AtlasCohort"}


@hookimpl
def register_outcomes() -> dict[str, str]:
    return {
        "death": f"{__name__}.tables:Death",
        "cohort-table": f"{__name__}.tables:TableOutcome",
        "atlas": f"{__name__}.atlas:AtlasOutcome",
    }
