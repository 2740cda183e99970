"""An output that is patient rows throughout. It is made out of sight, and moved into its folder once it is whole."""

from collections.abc import Mapping
from pathlib import Path

from omop_prognosis.folder import RunFolder


def publish(folder: RunFolder, files: Mapping[str, Path]) -> None:
    """Move `files` to their names in the folder, in order and for their owner alone, and list them in its marker."""
    folder.path.chmod(0o700)
    folder.facts["files"] = {name: path.stat().st_size for name, path in files.items()}
    folder.mark(finished=False)
    for name, path in files.items():
        path.chmod(0o600)
        path.replace(folder.file(name))
        for parent in Path(name).parents:
            (folder.path / parent).chmod(0o700)
