"""Paths that a user typed, as the nodes will see them. Over SSH, whatever is not code lies on the cluster."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from phalanx.backends.targets import Target
from phalanx.errors import PhalanxError
from phalanx.home import home
from phalanx.job.checks import parse_mount
from phalanx.record.job import OF_HOST, OF_VOLUME, Mount
from phalanx.remote import server
from phalanx.remote.host import Host, LinkDown
from phalanx.storage.area import in_folder, relative

_REMOTE_STORAGE = "~/phalanx-storage"


@dataclass(frozen=True)
class Paths:
    source_dir: Path
    host: Host
    dry_run: bool

    def in_home(self, path: str) -> str:
        """Resolve a path on the host, where a relative one starts at home."""
        if os.path.isabs(path):
            return os.path.normpath(path)
        there = "~"
        with self._unless_down():
            there = self.host.home()
        return os.path.normpath(os.path.join(there, "" if path == "~" else path.removeprefix("~/")))

    def in_code(self, path: str) -> str:
        """Make a path relative to the code's folder."""
        full = Path(os.path.normpath(self.source_dir / os.path.expanduser(path)))
        if not full.is_relative_to(self.source_dir):
            raise PhalanxError(f"{full} lies outside {self.source_dir}, so it would not reach the job. Copy it in.")
        return str(full.relative_to(self.source_dir))

    def environment(self, name: str) -> str:
        is_here = not self.host.alias and (self.source_dir / name / "bin").is_dir()
        return self.absolute(name, "--environment PATH") if "/" in name or is_here else name

    def links(self, links: list[str], must_exist: bool) -> dict[str, str]:
        parts = (link.partition("=") for link in links)
        found = {str(PurePosixPath(n)): self.absolute(source or n, f"--link {n}=PATH") for n, _, source in parts}
        for name in self.absent(found) if must_exist else []:
            where = self.host.spell(found[name])
            raise PhalanxError(f"Cannot link {name}: {where} does not exist. Create it, or give --link {name}=SOURCE.")
        return found

    def datasets(self, datasets: Mapping[str, str], must_exist: bool) -> dict[str, str]:
        """Resolve the datasets' paths. A dataset is read where it is, and never copied."""
        paths = {name: at for name, at in datasets.items() if "://" not in at}
        files = {name: self.absolute(at, f"--dataset {name}=PATH") if at else "" for name, at in paths.items()}
        for name in self.absent({name: at for name, at in files.items() if must_exist or not at}):
            where = self.host.spell(files[name] or self.source_dir)
            raise PhalanxError(
                f"The dataset {name} is not at {where}. Give a Parquet file, a folder of them, or a URL."
            )
        return {**datasets, **files}

    def storage(self, target: Target) -> str:
        chosen = target.storage or (_REMOTE_STORAGE if self.host.alias else str(home() / "storage"))
        return chosen if "://" in chosen else self.in_home(chosen)

    def mounts(self, mounts: list[str], storage: str, in_pods: bool) -> list[Mount]:
        found = {text: self._mount(parse_mount(text), storage, in_pods) for text in mounts}
        for text in self.absent({text: each.source for text, each in found.items()}):
            advice = "" if text.startswith(OF_HOST) else f" A path outside the storage is written {OF_HOST}PATH."
            raise PhalanxError(
                f"Cannot mount {text}: {self.host.spell(found[text].source)} does not exist. "
                f"Create it with `phalanx storage mkdir` or `upload`.{advice}"
            )
        return list(found.values())

    def require_mounted(self, mount: Mount, path: str) -> None:
        """Refuse a path that a read-only mount lacks. In a writable one, an earlier task may be what writes it."""
        source = mount.on_host(path)
        if mount.read_only and self.absent({path: source}):
            raise PhalanxError(f"{path} would be {self.host.spell(source)}, which does not exist. Upload it first.")

    def _mount(self, mount: Mount, storage: str, in_pods: bool) -> Mount:
        if mount.source.startswith(OF_VOLUME):
            if not in_pods:
                raise PhalanxError(f"{mount.source} is a volume of Kubernetes. Here, mount a folder or {OF_HOST}PATH.")
            return mount
        if mount.source.startswith(OF_HOST):
            return mount._replace(source=self.absolute(mount.source.removeprefix(OF_HOST), "--mount host:PATH"))
        if "://" in storage:
            raise PhalanxError(f"The storage {storage} cannot be mounted. The job can read it at $PHALANX_STORAGE.")
        if self.dry_run and self.host.is_started_to_ask:
            return mount._replace(source=str(PurePosixPath(storage, relative(mount.source))))
        return mount._replace(source=in_folder(self.host, storage, mount.source))

    def absolute(self, path: str, option: str) -> str:
        if not self.host.alias:
            return os.path.normpath(self.source_dir / os.path.expanduser(path))
        if not path.startswith(("/", "~/")):
            raise PhalanxError(
                f"The nodes cannot see {path} on this machine. Give {option}, in full, on {self.host.alias}."
            )
        return self.in_home(path)

    def absent(self, paths: Mapping[str, str]) -> list[str]:
        """Return the names whose paths the host knows to be missing."""
        visible, absent = [path for path in paths.values() if self.host.sees(path)], []
        if visible and not (self.dry_run and self.host.is_started_to_ask):
            with self._unless_down():
                absent = self.host.call(server.absent, visible)
        return [name for name, path in paths.items() if path in absent]

    def _unless_down(self) -> contextlib.AbstractContextManager[None]:
        """Suppress LinkDown in a dry run, which makes do without a host that cannot be reached."""
        return contextlib.suppress(LinkDown) if self.dry_run else contextlib.nullcontext()
