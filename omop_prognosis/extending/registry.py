"""Finds the installed plugins, and builds what a study names."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import pluggy

from omop_prognosis.errors import UserError
from omop_prognosis.extending import hooks

KINDS = {
    "study": "studies",
    "cohort": "cohorts",
    "outcome": "outcomes",
    "tokenizer": "tokenizers",
    "feature set": "feature_sets",
    "model": "models",
}


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    plugin: str
    package: str
    target: Any


class Registry:
    """What the installed plugins offer, and what `plugins`, modules or objects with hooks, add to that."""

    def __init__(self, *plugins: object) -> None:
        self.entries: list[Entry] = []
        self.broken: dict[str, str] = {}
        for point in entry_points(group=hooks.PROJECT):
            package = point.dist.name if point.dist else point.module
            try:
                self._add(point.load(), point.module, package)
            except Exception as error:  # someone else's code: it must not stop the studies that do not use it
                self.broken[f"{point.module} (package {package})"] = f"{type(error).__name__}: {error}"
        for plugin in plugins:
            name = getattr(plugin, "__name__", type(plugin).__name__)
            self._add(plugin, name, name)

    def _add(self, plugin: object, name: str, package: str) -> None:
        manager = pluggy.PluginManager(hooks.PROJECT)
        manager.add_hookspecs(hooks)
        manager.register(plugin)
        manager.check_pending()
        self.entries += [
            Entry(kind, key, name, package, target)
            for kind, hook in KINDS.items()
            for offered in getattr(manager.hook, f"register_{hook}")()
            for key, target in offered.items()
        ]

    def names(self, kind: str) -> list[str]:
        return sorted({entry.name for entry in self.entries if entry.kind == kind})

    def listing(self) -> str:
        lines = []
        for kind, hook in KINDS.items():
            lines.append(hook.replace("_", " ").capitalize())
            for name in self.names(kind):
                owners = [entry.plugin for entry in self.entries if (entry.kind, entry.name) == (kind, name)]
                lines.append(f"  {name:<20} {' and '.join(owners)}{': both claim this name' if owners[1:] else ''}")
        return "\n".join(lines + [f"Failed to load: {plugin}: {why}" for plugin, why in self.broken.items()])

    def entry(self, kind: str, name: str) -> Entry:
        found = [entry for entry in self.entries if (entry.kind, entry.name) == (kind, name)]
        if len(found) > 1:
            owners = " and ".join(f"{entry.plugin} (package {entry.package})" for entry in found)
            raise UserError(f"The {kind} '{name}' is claimed by {owners}. Uninstall one, or rename its {kind}.")
        if not found:
            broken = "".join(f" The plugin {plugin} failed to load: {why}." for plugin, why in self.broken.items())
            raise UserError(f"No {kind} is named '{name}'. Choose from: {', '.join(self.names(kind))}.{broken}")
        return found[0]

    def load(self, kind: str, name: str) -> Any:
        entry = self.entry(kind, name)
        try:
            return pkgutil.resolve_name(entry.target) if isinstance(entry.target, str) else entry.target
        except Exception as error:
            raise UserError(
                f"The {kind} '{name}' of the plugin {entry.plugin} failed to load: {type(error).__name__}: {error}. "
                f"Repair or reinstall the package {entry.package}."
            ) from error

    def build(self, kind: str, settings: Mapping[str, Any]) -> Any:
        """Make the plugin that `settings["use"]` names, with the other keys as its options."""
        options = dict(settings)
        if "use" not in options:
            raise UserError(f"The {kind} needs a `use` key. Choose from: {', '.join(self.names(kind))}.")
        name = options.pop("use")
        return self.load(kind, name).parse(options, f"the {kind} '{name}'")
