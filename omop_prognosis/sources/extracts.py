"""Recognises a folder that `extract` wrote, and refuses one that is not whole."""

from pathlib import Path

from omop_prognosis.errors import UserError
from omop_prognosis.folder import MARKER, read_marker
from omop_prognosis.options import require_format
from omop_prognosis.sources.site import Site

FORMAT = 1


def site_for_folder(folder: Path, site: Site) -> Site:
    """Check a folder of tables before an engine reads it. An extract that is not whole is a `UserError`.

    Args:
        folder: The folder.
        site: The hospital's settings.

    Returns:
        The settings to read it by. In an extract, the cohort table is always called `cohort`.
    """
    marker = read_marker(folder)
    if marker.get("command") != "extract":
        return site
    if not marker["finished"]:
        raise UserError(f"The extract in {folder} is not finished. Give its `extract` command again.")
    require_format(marker.get("extract_format"), FORMAT, folder)
    for name, size in marker["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise UserError(
                f"{folder / name} is missing, or is not as `extract` wrote it. Copy or extract it again. If you "
                f"changed it on purpose, delete {folder / MARKER}."
            )
    return site.model_copy(update={"cohort_table": "cohort"})
