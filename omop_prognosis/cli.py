"""The command line: a thin layer over the Python API, which it imports only on use."""

import atexit
import gc
import json
import logging
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

import omop_prognosis as api
from omop_prognosis.errors import UserError

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

_STUDY_HELP = "A built-in study, such as ckd or covid, or a TOML file."
Study = Annotated[str, typer.Argument(help=_STUDY_HELP)]
OptionalStudy = Annotated[str | None, typer.Argument(help=_STUDY_HELP)]
Model = Annotated[str, typer.Argument(help="A model folder or a hub id.")]
Models = Annotated[str, typer.Argument(help="A model folder, a hub id, or a run folder for all its models.")]
Cdm = Annotated[str, typer.Option(help="A folder of CSV or Parquet, a DuckDB or SQLite file, or a database URL.")]
Out = Annotated[Path, typer.Option(help="The folder to write.")]
Site = Annotated[Path | None, typer.Option(help="A TOML file with this hospital's schemas, codes and units.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the study.")]
AsOf = Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="Use only what was known by the end of this day.")]


def _study(name: str | None, overrides: list[str] | None) -> Any:
    if name is None and overrides:
        raise UserError("--set overrides a key of a study, so name a study too.")
    return None if name is None else api.load_study(name, overrides or ())


def _listed(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]


@app.callback(invoke_without_command=True)
def _root(show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """From an OMOP database to a validated, shareable prognosis model. For research use; not a medical device."""
    if show_version:
        print(version("omop-prognosis"))
        raise typer.Exit


@app.command()
def demo(out: Out = Path("demo")) -> None:
    """Simulate a hospital, and run the built-in studies on it at a small size."""
    api.demo(out)


@app.command()
def simulate(
    patients: Annotated[int, typer.Option()],
    out: Out,
    seed: int = 0,
    habits: Annotated[
        str, typer.Option(metavar="A,B", help="Write them down as real databases do: all, lossless, or single habits.")
    ] = "",
    scenario: Annotated[str | None, typer.Option(help="A simulator that `plugins` lists, if not the default.")] = None,
) -> None:
    """Write a simulated OMOP hospital, with each patient's true risk."""
    print(f"Simulated {patients:,} patients in {api.simulate(patients, out, seed, habits, scenario)}.")


@app.command()
def check(
    cdm: Cdm,
    study: OptionalStudy = None,
    site: Site = None,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say whether the data can carry a study, what in them threatens it, and how long it will take."""
    loaded = _study(study, overrides)
    from omop_prognosis.commands.check import as_text

    found = api.check(loaded, cdm, site)
    print(json.dumps(found, indent=1) if as_json else as_text(found))


@app.command()
def cohort(study: Study, cdm: Cdm, out: Out, site: Site = None, overrides: Overrides = None) -> None:
    """Write a study's labels, split and flow chart."""
    loaded = _study(study, overrides)
    api.cohort(loaded, cdm, out, site)
    print(f"Labels: {out / 'patients' / 'labels.parquet'}")


@app.command()
def tokenize(
    cdm: Cdm,
    out: Out,
    study: OptionalStudy = None,
    site: Site = None,
    overrides: Overrides = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A tokenizer that `plugins` lists, or a model whose own is used as it is.")
    ] = None,
) -> None:
    """Fit a tokenizer and write sequences: a study's samples, or every person's whole record."""
    loaded = _study(study, overrides)
    print(f"Tokenizer: {api.tokenize(loaded, cdm, out, site, tokenizer).tokenizer_folder}")


@app.command()
def pretrain(
    cdm: Cdm,
    out: Out,
    study: OptionalStudy = None,
    site: Site = None,
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(help="The study's first sequence model, unless named.")] = None,
) -> None:
    """Pre-train an encoder on a study's training patients or the whole hospital, to push or fine-tune."""
    loaded = _study(study or api.Registry().default("study"), overrides)
    print(f"Encoder: {api.pretrain(loaded, cdm, out, site, model)}")


@app.command()
def run(
    study: Study,
    cdm: Cdm,
    out: Out,
    site: Site = None,
    overrides: Overrides = None,
    models: Annotated[str | None, typer.Option(metavar="A,B", help="In place of the study's models.")] = None,
) -> None:
    """Train and evaluate a study's models, and write the report. The same command resumes a broken run.

    On a finished run, it takes more models, other thresholds or more repeats, and fits only what is new.
    """
    loaded = _study(study, overrides)
    api.run(loaded, cdm, out, site, _listed(models))
    print(f"Report: {out / 'report.html'}")


@app.command()
def bundle_checkpoint(
    checkpoint: Annotated[Path, typer.Argument(help="A folder that your own Trainer script saved.")],
    tokens: Annotated[Path, typer.Option(help="The folder that `tokenize STUDY` wrote for that script.")],
    cdm: Cdm,
    out: Out,
    site: Site = None,
    model: Annotated[str | None, typer.Option(help="The sequence model whose network it is, if in doubt.")] = None,
    horizon: Annotated[float | None, typer.Option(help="The day that a classifier of two classes is for.")] = None,
) -> None:
    """Calibrate and evaluate a checkpoint from your own script, and make it a bundle."""
    print(f"Bundle: {api.bundle_checkpoint(checkpoint, tokens, cdm, out, site, model, horizon).folders.public}")


@app.command()
def validate(
    model: Models,
    cdm: Cdm,
    out: Out,
    site: Site = None,
    recalibrate: Annotated[
        bool, typer.Option("--recalibrate", help="Also write bundles calibrated to this CDM.")
    ] = False,
) -> None:
    """Run a model's own study on another CDM, with nothing refitted."""
    api.validate(model, cdm, out, site, recalibrate)
    print(f"Report: {out / 'report.html'}")


@app.command()
def pool(
    runs: Annotated[list[Path], typer.Argument(help="Each site's folder from `validate` or `run`, less patients/.")],
    out: Out,
    models: Annotated[str | None, typer.Option(metavar="A,B", help="The models to pool, if not all.")] = None,
) -> None:
    """Make a random-effects meta-analysis of several sites' results."""
    api.pool(runs, out, _listed(models))
    print(f"Report: {out / 'report.html'}")


@app.command()
def predict(
    model: Models,
    cdm: Cdm,
    out: Annotated[Path, typer.Option(help="The .parquet or .csv file to write.")],
    site: Site = None,
    as_of: AsOf = None,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="RISK", help="Write only those at or above this risk, highest first, with their reasons."),
    ] = None,
    horizon: Annotated[float | None, typer.Option(metavar="DAYS", help="The horizon that --threshold is for.")] = None,
    cohort_id: Annotated[
        int | None, typer.Option(metavar="ID", help="Write that list as an OHDSI cohort table, with this id.")
    ] = None,
) -> None:
    """Score patients, or list those above a risk. It needs no outcomes or follow-up."""
    api.predict(model, cdm, out, site, as_of, threshold=threshold, horizon=horizon, cohort_id=cohort_id)
    print(f"{'Risks' if threshold is None else 'List'}: {out}")


@app.command()
def explain(
    model: Model,
    cdm: Cdm,
    person: Annotated[int, typer.Option(help="A person_id.")],
    out: Annotated[Path, typer.Option(help="The .html, .png, .svg or .pdf file to write.")],
    site: Site = None,
    as_of: AsOf = None,
) -> None:
    """Draw one patient's timeline, their risks, and the records that drove them."""
    api.explain(model, cdm, person, out, site, as_of)
    print(f"Explanation: {out}")


@app.command()
def embed(
    model: Model,
    cdm: Cdm,
    out: Annotated[Path, typer.Option(help="The .parquet file to write.")],
    site: Site = None,
    as_of: AsOf = None,
) -> None:
    """Write a vector for each patient, from a sequence model or an encoder."""
    api.embed(model, cdm, out, site, as_of)
    print(f"Embeddings: {out}")


@app.command()
def export(cdm: Cdm, out: Out, study: OptionalStudy = None, site: Site = None, overrides: Overrides = None) -> None:
    """Write a MEDS dataset: of everyone, or of a study's people with their labels and split."""
    loaded = _study(study, overrides)
    print(f"MEDS dataset: {api.export(loaded, cdm, out, site)}")


@app.command()
def extract(
    cdm: Annotated[str, typer.Option(metavar="URL", help="A database URL, such as mssql://... or snowflake://...")],
    out: Out,
    site: Site = None,
    cohort_id: Annotated[
        int | None, typer.Option(metavar="ID", help="Copy only the people of this cohort in the cohort table.")
    ] = None,
    part_rows: Annotated[int, typer.Option(help="The rows in each query and file, roughly.")] = 5_000_000,
) -> None:
    """Copy a warehouse's CDM into a private Parquet folder. The same command resumes a broken copy."""
    print(f"CDM: {api.extract(cdm, out, site, cohort_id, part_rows)}")


@app.command()
def push(
    model: Model,
    repo: Annotated[str, typer.Argument(help="OWNER/NAME on the hub at HF_ENDPOINT.")],
    public: Annotated[bool, typer.Option("--public", help="Allow a repo that anyone can read.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files, and send nothing.")] = False,
) -> None:
    """Upload a model to a private repo on your Hugging Face hub."""
    files = api.push(model, repo, public, dry_run)
    print(f"Would upload to {repo}:" if dry_run else f"Uploaded to {repo}:", *files, sep="\n  ")


@app.command()
def plugins(name: Annotated[str | None, typer.Argument(help="One to describe, with its options.")] = None) -> None:
    """List the installed studies, cohorts, outcomes, models, labs and the rest, or describe one."""
    from omop_prognosis.commands.plugins import describe_plugin, list_plugins

    print(describe_plugin(api.Registry(), name) if name else list_plugins(api.Registry()))


@app.command()
def new_plugin(
    name: str,
    out: Annotated[Path | None, typer.Option(help="The folder to write; NAME by default.")] = None,
    kind: Annotated[str, typer.Option(help="cohort, outcome or model.")] = "cohort",
) -> None:
    """Write an installable plugin with a passing test."""
    from omop_prognosis.commands.new_plugin import write_plugin

    folder = write_plugin(name, out, kind)
    print(f"Next: pip install -e {folder.absolute()} && pytest {folder}")


def main() -> None:
    """Run the command line, and turn a user's mistake into one message."""
    log = logging.getLogger("omop_prognosis")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # The libraries make millions of lasting objects, which the collector would walk again and again, and at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="omop-prognosis")
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        sys.exit(
            f"Error: {error.strerror or error}{place}. Put that right and give the same command again; finished "
            "work is kept."
        )
