"""Paths that a user typed, as the nodes will see them. Over SSH, whatever is not code lies on the cluster."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from phalanx.errors import PhalanxError
from phalanx.hosts.host import Host, LinkDown


@dataclass(frozen=True)
class Paths:
    source_dir: Path
    host: Host
    dry_run: bool

    def in_home(self, path: str) -> str:
        """On the host, where a relative path starts at home."""
        if os.path.isabs(path):
            return os.path.normpath(path)
        try:
            home = self.host.ask("hello", variables="")["home"]
        except LinkDown:
            if not self.dry_run:
                raise
            home = "~"
        return os.path.normpath(os.path.join(home, "" if path == "~" else path.removeprefix("~/")))

    def in_code(self, path: str) -> str:
        """Relative to the code's folder."""
        full = Path(os.path.normpath(self.source_dir / os.path.expanduser(path)))
        if not full.is_relative_to(self.source_dir):
            raise PhalanxError(f"{full} lies outside {self.source_dir}, so it would not reach the job. Copy it in.")
        return str(full.relative_to(self.source_dir))

    def environment(self, name: str) -> str:
        is_here = not self.host.alias and (self.source_dir / name / "bin").is_dir()
        return self._absolute(name, "--environment PATH") if "/" in name or is_here else name

    def links(self, links: list[str], must_exist: bool) -> dict[str, str]:
        parts = (link.partition("=") for link in links)
        found = {str(PurePosixPath(n)): self._absolute(source or n, f"--link {n}=PATH") for n, _, source in parts}
        for name in self._absent(found) if must_exist else []:
            where = self.host.spell(found[name])
            raise PhalanxError(f"Cannot link {name}: {where} does not exist. Create it, or give --link {name}=SOURCE.")
        return found

    def datasets(self, datasets: Mapping[str, str], must_exist: bool) -> dict[str, str]:
        """A path is read where it is, never copied."""
        files = {
            n: self._absolute(at, f"--dataset {n}=PATH") if at else "" for n, at in datasets.items() if "://" not in at
        }
        for name in self._absent({name: at for name, at in files.items() if must_exist or not at}):
            where = self.host.spell(files[name] or self.source_dir)
            raise PhalanxError(
                f"The dataset {name} is not at {where}. Give a Parquet file, a folder of them, or a URL."
            )
        return {**datasets, **files}

    def _absolute(self, path: str, option: str) -> str:
        if not self.host.alias:
            return os.path.normpath(self.source_dir / os.path.expanduser(path))
        if not path.startswith(("/", "~/")):
            raise PhalanxError(
                f"The nodes cannot see {path} on this machine. Give {option}, in full, on {self.host.alias}."
            )
        return self.in_home(path)

    def _absent(self, paths: Mapping[str, str]) -> list[str]:
        try:
            absent = self.host.ask("absent", paths=list(paths.values())) if paths else []
        except LinkDown:
            if not self.dry_run:
                raise
            return []
        return [name for name, path in paths.items() if path in absent]
