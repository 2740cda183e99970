"""A simulated OMOP hospital whose true risks are known."""

from omop_prognosis import hookimpl


@hookimpl
def register_simulators() -> dict[str, str]:
    names = ("siblings", "answers", "order", "close-order")
    scenarios = {name: f"{__name__}.scenarios:{name.replace('-', '_')}" for name in names}
    return {"kidney-and-covid": f"{__name__}.hospital:write_hospital", **scenarios}


@hookimpl
def register_defaults() -> dict[str, str]:
    return {"simulator": "kidney-and-covid"}
