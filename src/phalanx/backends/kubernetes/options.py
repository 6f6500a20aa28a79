"""Kubernetes' own options of a job, and the settings of its targets."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

from phalanx.job.checks import one_line
from phalanx.job.declaration import SHAPE, TARGET, OptionGroup, option

_MOST_PIECES = 100_000
_NOT_A_TEMPLATE = "a patch is a pod template, with `spec` or `metadata` at its top"


def _taints(taints: list[str]) -> list[str]:
    for taint in taints:
        if not re.fullmatch(r"[\w./-]+(=[\w.-]*)?(:(NoSchedule|PreferNoSchedule|NoExecute))?", taint, re.ASCII):
            raise ValueError(f"write {taint} as KEY, KEY=VALUE or KEY=VALUE:NoSchedule")
    return taints


def _labels(labels: dict[str, str]) -> dict[str, str]:
    for key in labels:
        if key.startswith("phalanx/"):
            raise ValueError(f"{key} is among the labels by which Phalanx finds its pods; choose another prefix")
    return labels


def _amounts(resources: dict[str, str]) -> dict[str, str]:
    for name, amount in resources.items():
        if not re.fullmatch(r"\d+(\.\d+)?(m|[kMGTP]|[KMGTP]i)?", amount, re.ASCII):
            raise ValueError(f"{name}={amount} is not an amount, such as 1 or 100Gi")
    return resources


def read_patch(given: Any) -> dict[str, Any]:
    """Read a pod patch from a mapping, YAML text, or a file's name."""
    import yaml

    try:
        if isinstance(given, str | Path):
            is_text = str(given).lstrip().startswith("{") or "\n" in str(given)
            given = yaml.safe_load(str(given) if is_text else Path(given).expanduser().read_bytes())
        # YAML's aliases can make a small file endless.
        pieces = list(itertools.islice(json.JSONEncoder(default=str).iterencode(given), _MOST_PIECES))
    except OSError as error:
        raise ValueError(f"could not read {given}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError, TypeError) as error:
        raise ValueError(f"it is not valid YAML: {' '.join(str(error).split())}") from None
    if len(pieces) == _MOST_PIECES:
        raise ValueError("it is too large for a pod")
    if not isinstance(given, dict) or not given.keys() <= {"spec", "metadata"}:
        raise ValueError(_NOT_A_TEMPLATE)
    if not all(isinstance(part, dict) for part in given.values()) or "template" in given.get("spec", {}):
        raise ValueError(_NOT_A_TEMPLATE)
    for kind in ("containers", "initContainers"):
        listed = given.get("spec", {}).get(kind, [])
        if not isinstance(listed, list) or not all(isinstance(each, dict) and "name" in each for each in listed):
            raise ValueError(f"{kind} must be a list, each with a name; the job's own is `main`")
    return dict(json.loads("".join(pieces)))


def _patches(given: Any) -> list[dict[str, Any]]:
    return [read_patch(each) for each in (given if isinstance(given, list) else [given])]


class KubernetesOptions(OptionGroup):
    """Kubernetes"""

    node_group: str | None = option(
        "NAME|LABEL=VALUE", SHAPE, label="Node group", names_a_pool=True, read=one_line, also_on="lepton"
    )
    """Kubernetes and Lepton: the nodes to run on."""
    priority: str | None = option("CLASS", TARGET, read=one_line, also_on="lepton")
    """Kubernetes and Lepton: a priority class."""
    service_account: str | None = option("NAME", TARGET, read=one_line)
    """Kubernetes: the pods' service account."""
    queue: str | None = option("NAME", TARGET, read=one_line)
    """Kubernetes: Kueue's local queue."""
    labels: dict[str, str] = option("KEY=VALUE", TARGET, check=_labels, adds=True)
    """Kubernetes: a label for the Job and its pods."""
    annotations: dict[str, str] = option("KEY=VALUE", TARGET, adds=True)
    """Kubernetes: an annotation for the Job and its pods."""
    node_selector: dict[str, str] = option("LABEL=VALUE", SHAPE, adds=True)
    """Kubernetes: a label that the nodes must have."""
    tolerations: list[str] = option("KEY[=VALUE][:EFFECT]", SHAPE, check=_taints, adds=True, joins_defaults=True)
    """Kubernetes: a taint to tolerate."""
    resources: dict[str, str] = option("NAME=AMOUNT", SHAPE, check=_amounts, adds=True, also_on="ray")
    """Kubernetes and Ray: an extra resource for each node, such as rdma/hca=1."""
    pod_patch: list[dict[str, Any]] = option("FILE|YAML", SHAPE, read=_patches, adds=True)
    """Kubernetes: a patch to merge into the pod template."""


class KubernetesSettings(OptionGroup):
    volume: str | None = option("PVC[:PATH]")
    """Kubernetes: a claim that all pods share, at /volume."""
    namespace: str | None = option("NAME")
    """Kubernetes. Default: the context's."""
    context: str | None = option("NAME")
    """Kubernetes. Default: the current one."""
    helper_image: str | None = option("IMAGE")
    """Kubernetes: a small image with Python, to reach the volume."""
    helper_patch: str | None = option("FILE|YAML")
    """Kubernetes: merged into the template of the pod that reaches the volume."""
