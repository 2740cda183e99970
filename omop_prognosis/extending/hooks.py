"""The hooks. Each returns a dict by name, whose values are classes or, to put off heavy imports, "module:Class"."""

from typing import Any

import pluggy

PROJECT = "omop_prognosis"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def register_cohorts() -> Any:
    """`Cohort` classes: who is predicted for, and when."""


@hookspec
def register_outcomes() -> Any:
    """`Outcome` classes: what is predicted."""


@hookspec
def register_tokenizers() -> Any:
    """`Tokenizer` classes: from timelines to sequences."""


@hookspec
def register_feature_sets() -> Any:
    """`FeatureSet` classes: from timelines to a table."""


@hookspec
def register_models() -> Any:
    """`Model` classes: from timelines to risks."""


@hookspec
def register_studies() -> Any:
    """Named studies, each a dict with the keys of a study file."""
