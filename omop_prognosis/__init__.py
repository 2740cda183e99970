"""From an OMOP database to a validated, shareable prognosis model.

Each command is a function here: `extract`, `check`, `cohort`, `tokenize`, `export`, `pretrain`, `run`,
`bundle_checkpoint`, `validate`, `pool`, `predict`, `explain`, `embed` and `push`. Plugins build on `Cohort`, `Outcome`,
`FeatureSet`, `Tokenizer` and `Model`. The modules `tabular`, `training`, `sources`, `arrays` and `testing` are public
too. Names are imported on first use.

Examples:
    The examples of the other functions go on from this one, on simulated patients.

    >>> import omop_prognosis as op
    >>> hospital, other_hospital = op.simulate(300, "hospital"), op.simulate(200, "other", seed=1)
    >>> study = {"name": "death", "horizons": [1825], "models": ["lasso"], "resamples": 20}
    >>> study |= {"cohort": {"use": "cohort-table", "cohort_definition_id": 1}, "outcome": {"use": "death"}}
    >>> op.run(study, hospital, "run").path.name
    'run'
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
