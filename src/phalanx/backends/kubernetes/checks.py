"""Asking the cluster about a launch's objects before any is created. Only what is sure to fail is refused."""

from typing import TYPE_CHECKING

from phalanx.backends.base import Rejected
from phalanx.backends.kubernetes import kueue
from phalanx.backends.services import Refusal
from phalanx.memory import remembered
from phalanx.record.files import Json

if TYPE_CHECKING:
    from phalanx.backends.kubernetes.api import Api


def of_objects(api: "Api", objects: list[Json]) -> list[str]:
    """Have the API server try each object, and return its warnings and ours."""
    warnings = []
    for manifest in objects:
        if manifest["kind"] == "Secret":  # It holds only names so far, and a registry's login must be JSON.
            manifest = manifest | {"stringData": dict.fromkeys(manifest["stringData"], "{}")}
        try:
            admitted, said = api.dry_run(manifest)
        except Refusal as refusal:
            # A held launch is created later, when the quota may have room again.
            if "exceeded quota" not in str(refusal) and refusal.code != 409:
                raise Rejected(str(refusal)) from None
            warnings.append(f"for now, {str(refusal).rstrip('.')}")
            continue
        warnings += [f"Kubernetes says: {each}" for each in said]
        if manifest["kind"] == "Job":
            warnings += kueue.check_queue(api, admitted)
    return list(dict.fromkeys(warnings))


@remembered
def of_claim(api: "Api", name: str) -> list[str]:
    try:
        modes = api.request("GET", api.path("persistentvolumeclaims", name))["spec"]["accessModes"]
    except Refusal as refusal:
        if refusal.code == 404:
            raise Rejected(
                f"The namespace {api.namespace} has no claim named {name}. Create it, or fix the target's --volume."
            ) from None
        return []
    if "ReadWriteMany" in modes:
        return []
    return [f"pvc/{name} is {modes[0]}, so only pods on the helper's machine can start"]
