"""Reading a kubeconfig, and logging in with it."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from phalanx.backends.kubernetes.settings import NO_CLIENT, Settings
from phalanx.errors import PhalanxError
from phalanx.record.files import Json
from phalanx.remote.host import LinkDown

try:
    import urllib3
    import yaml
    from kubernetes import client, config
    from kubernetes.config import kube_config
    from oauthlib.oauth2 import OAuth2Error  # type: ignore[import-untyped]
    from requests import RequestException
except ImportError:
    raise LinkDown(NO_CLIENT) from None

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_BAD_CONFIG = (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError, KeyError, AttributeError)


def current_context(kubeconfig: str, name: str | None) -> tuple[str, str]:
    """Find a context's name and namespace. Inside a pod there need be none."""
    try:
        contexts, current = config.list_kube_config_contexts(kubeconfig or None)
    except _BAD_CONFIG as error:
        if _OWN_NAMESPACE.exists() and not (name or kubeconfig):
            return "", _OWN_NAMESPACE.read_text().strip()
        raise PhalanxError(_unreadable(kubeconfig, error)) from None
    known = {each["name"]: each for each in contexts}
    if name and name not in known:
        raise PhalanxError(f"Your kubeconfig has no context named {name}. It has {', '.join(known)}.")
    chosen = known[name] if name else current
    return chosen["name"], chosen["context"].get("namespace") or "default"


def log_in(settings: Settings) -> client.Configuration:
    """Read the credentials afresh, and renew them if they have expired."""
    configuration = client.Configuration()
    try:
        if settings.context:
            _load(settings, configuration)
        else:
            config.load_incluster_config(configuration)
    except OAuth2Error as error:
        raise expired(settings, f"its provider would not renew it: {error.error}") from None
    except (RequestException, urllib3.exceptions.HTTPError, client.ApiException):
        raise expired(settings, "its provider could not be reached") from None
    except _BAD_CONFIG as error:
        raise LinkDown(_unreadable(settings.kubeconfig, error)) from None
    return configuration


def expired(settings: Settings, why: str) -> LinkDown:
    context = f" --context {settings.context}" if settings.context else ""
    return LinkDown(
        f"Your login to Kubernetes has expired or is not valid ({why}). "
        f"Log in again, so that `kubectl{context} -n {settings.namespace} get pods` works."
    )


def _load(settings: Settings, configuration: client.Configuration) -> None:
    files = kube_config.KubeConfigMerger(settings.kubeconfig or kube_config.KUBE_CONFIG_DEFAULT_LOCATION)
    if files.config is None:
        raise config.ConfigException("there is no such file")
    kube_config.KubeConfigLoader(files.config, settings.context, config_base_path=None).load_and_set(configuration)
    # An OIDC provider may accept each refresh token only once, so losing the new one would log kubectl out too.
    for path, content in files.config_files.items():
        if content != files.config_saved[path]:
            with contextlib.suppress(OSError):
                _save(Path(path).resolve(), content)


def _save(file: Path, content: Json) -> None:
    """Replace the file whole. The client would write in place, while other commands may be reading it."""
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, file.name)
        draft.write_text(yaml.safe_dump(content, sort_keys=False))
        shutil.copymode(file, draft)
        os.replace(draft, file)


def _unreadable(kubeconfig: str, error: Exception) -> str:
    # A parser's message quotes the line, which may hold a token.
    why = error if isinstance(error, config.ConfigException | OSError) else "it is not a valid kubeconfig"
    return f"Could not use {kubeconfig or '~/.kube/config'} ({str(why).rstrip('.')}). Fix it, or set KUBECONFIG."
