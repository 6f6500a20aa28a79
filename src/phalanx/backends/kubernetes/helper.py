"""The volume as a host. A small pod serves the desk; commands share it, and it ends itself when it has been idle."""

import functools
import io
import time
from typing import IO, TYPE_CHECKING, Any, cast

from phalanx.backends.kubernetes import manifests, pods
from phalanx.backends.kubernetes.settings import Settings
from phalanx.hosts import desk
from phalanx.hosts.host import LinkDown
from phalanx.hosts.remote import ANSWER_TIMEOUT, RemoteHost, desk_program
from phalanx.record.files import Json
from phalanx.record.words import duration

if TYPE_CHECKING:
    from phalanx.backends.kubernetes.api import Api
    from phalanx.backends.kubernetes.session import Session

_START_TIMEOUT = 180.0
_LOOK_FOR_CAUSE_AFTER = 2.0
_DIALS = 3


class VolumeHost(RemoteHost):
    is_started_to_ask = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(f"pvc/{settings.volume}")
        self._settings = settings
        self._link: tuple[Session, IO[bytes]] | None = None

    @functools.cached_property
    def api(self) -> "Api":
        """Not before it is needed: a run that has ended is read without the cluster."""
        from phalanx.backends.kubernetes.api import Api

        return Api(self._settings)

    def home(self) -> str:
        return self._settings.mount

    def sees(self, path: str) -> bool:
        return self._settings.within(path) is not None

    def pod(self) -> str:
        """The helper's name, once it runs."""
        manifest = manifests.helper(self._settings)
        name, began, job = manifest["metadata"]["name"], time.monotonic(), None
        why = "it has no pod"
        while (waited := time.monotonic() - began) < _START_TIMEOUT:
            found = self.api.find("pods", labelSelector=f"{manifests.JOB_NAME}={name}")
            if ready := [pod for pod in found if pods.is_at_work(pod) and not pods.is_leaving(pod)]:
                return str(ready[0]["metadata"]["name"])
            job = self.api.create(manifest)
            own = [pod for pod in found if job and pods.belongs_to(pod, job)]
            if job and (pods.end_of(job) or any(pods.has_ended(pod) or pods.is_leaving(pod) for pod in own)):
                self.api.delete("jobs", name)
                if broken := next(filter(pods.never_ran, own), None):
                    raise self._cannot_start(pods.how_it_ended(broken))
            elif job and waited > _LOOK_FOR_CAUSE_AFTER:
                why = self._why_waiting(job, own) or why
            time.sleep(min(1.0, 0.05 + waited / 20))
        raise self._cannot_start(f"after {duration(_START_TIMEOUT)}, {why}")

    def _why_waiting(self, job: Json, own: list[Json]) -> str | None:
        trouble = pods.trouble(own[0], self.api.warnings) if own else pods.refusal(self.api.warnings(job))
        if trouble and (trouble.is_final or not own or pods.stuck_on(own[0])):
            self.api.delete("jobs", job["metadata"]["name"])
            raise self._cannot_start(trouble.text)
        return trouble.text if trouble else None

    def _cannot_start(self, why: str) -> LinkDown:
        return LinkDown(
            f"The helper pod that reaches {self.alias} did not start: {why.rstrip('.')}. "
            "A target's --volume, --helper-image and --pod-patch shape it."
        )

    def _exchange(self, request: dict[str, Any], data: bytes | None) -> tuple[dict[str, Any], bytes | None]:
        session, answers = self._link or self._dial()
        session.wait_at_most(None if request.get("limit", 0) is None else ANSWER_TIMEOUT)
        try:
            desk.send(cast(IO[bytes], session), request, data)
            return desk.receive(answers)
        except KeyboardInterrupt:
            # The answer would be taken for the next request's.
            self._hang_up()
            raise

    def _dial(self, tries: int = _DIALS) -> "tuple[Session, IO[bytes]]":
        start, program = desk_program("python3", first="KEEPER = 1\n")
        pod = self.pod()
        try:
            session = self.api.open_exec(pod, start)
            self._link = session, io.BufferedReader(session)
            session.wait_at_most(_START_TIMEOUT)
            session.write(program)
            if desk.GREETING not in iter(self._link[1].readline, b""):
                raise EOFError
        except (LinkDown, OSError, EOFError):
            if tries == 1:
                raise
            # It may just have ended, a moment before Kubernetes says so.
            self._hang_up()
            time.sleep(1)
            return self._dial(tries - 1)
        return self._link

    def _hang_up(self) -> str:
        link, self._link = self._link, None
        if link is None:
            return ""
        link[0].close()
        return " ".join(link[0].errors.decode(errors="replace").splitlines()[-1:])

    def _explain(self, error: Exception) -> LinkDown:
        said = self._hang_up() or "no answer"
        return error if isinstance(error, LinkDown) else LinkDown(f"Lost the helper pod of {self.alias} ({said}).")
