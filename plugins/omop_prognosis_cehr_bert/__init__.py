"""CEHR-BERT (Pang et al., 2021), the baseline of the ProQ-BERT paper."""

from omop_prognosis import hookimpl


@hookimpl
def register_tokenizers() -> dict[str, str]:
    return {"cehr": f"{__name__}.tokens:Cehr"}


@hookimpl
def register_models() -> dict[str, str]:
    return {"cehr-bert": f"{__name__}.model:CehrBert"}
