"""Imports a package's public names on first use, so that `--help` loads neither Ibis nor torch."""

import ast
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def exports(init_file: str) -> tuple[Callable[[str], Any], list[str]]:
    """A module's `__getattr__` and `__all__`, from its `from x import y as y` lines, so that each name stands once."""
    homes = {
        alias.name: node.module or ""
        for node in ast.walk(ast.parse(Path(init_file).read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname == alias.name
    }

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"{Path(init_file).parent.name} has no attribute '{name}'")
        return getattr(import_module(homes[name]), name)

    return find, sorted(homes)
