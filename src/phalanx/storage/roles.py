"""What a path that Git ignores is probably for, judged by its name. Git ignores inputs and outputs alike."""

import re
from enum import Enum, auto
from pathlib import PurePosixPath


class Role(Enum):
    CLUTTER = auto()
    """Editors' and tools' files, and logs. No job misses them."""
    OUTPUT = auto()
    """What an earlier run left, and a new one must not resume from."""
    PRIVATE = auto()
    """It may hold keys, so it is never copied."""
    INPUT = auto()


def _names(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


def _with_word(words: str) -> re.Pattern[str]:
    """Match a name that has one of these words, as `out` is in `out-small` and `my_out2`, and not in `layout`."""
    return _names(rf"(.*[^a-z])?({words})([^a-z].*)?")


_TOOLS = _names(
    r"\.(idea|vscode|history|ds_store|coverage(\..*)?|tox|nox|hypothesis|direnv|eggs|python-version|venv)"
    r"|htmlcov|node_modules|dist|thumbs\.db|.*(\.(py[co]|sw[op]|code-workspace)|~)"
)
_LOG_FILES = _names(r".*\.(log|out|err)(\.\d+)?|events\.out\.tfevents\..*")
_LOG_FOLDERS = _names(r"(.*[-_])?(logs?|log_?dir)|logs[-_\d].*|\.?(wandb|mlruns|tensorboard|tb|aim|neptune)")
_PRIVATE = _names(
    r"\.env(rc|[-_.].*)?|.*\.(env|pem|key|p12)|(.*[-_.])?env\.sh|id_(rsa|ed25519|ecdsa)|kaggle\.json"
    r"|\.(netrc|pypirc|npmrc|aws|ssh|kube)|(.*[-_.])?(token|keys?)(\.(txt|json|ya?ml))?"
    r"|(.*[^a-z])?(secrets?|credentials?|passwords?|api.?keys?|service.?account)([^a-z].*)?"
)
_DATA = _with_word(r"data|datasets?|corpus|corpora|pretrained|assets|features|embeddings|tokenizers?|cache")
_CHECKPOINTS = _with_word(r"ckpts?|checkpoints?")
_PROGRESS = _with_word(r"snapshots?|last|latest|best|resume|state|progress|epochs?|steps?")
_OUTPUT_FOLDERS = _with_word(
    r"out|outputs?|outdir|runs?|multirun|results?|exps?|experiments?|saved?|saves|work.?dirs?|models|artifacts"
)
_OUTPUT_FILES = _with_word(r"outputs?|results?|metrics|history|done|study")
_WEIGHTS = _names(
    r".*\.(pth?|ckpt|safetensors|distcp|keras|msgpack)(\.tar)?|.*(model|optimizer|weights).*\.(bin|pkl|h5|npz|zip)"
)
_SOURCE = _names(r".*\.(py|pyi|sh|so|ya?ml|toml)")
_INPUT_OPTION = _with_word(r"init|pretrained|base|from|load|weights|teacher|input|data|dataset|file|name.or.path")
_OUTPUT_OPTION = _names(r"-o|\d?>>?|(.*[^a-z])?(out|save|dest|export|log|resume|ckpt|checkpoint).*")


def role_of(name: str, is_folder: bool) -> Role:
    """`name` is relative to the job's folder."""
    *folders, last = _in_words(name).split("/")
    if _TOOLS.fullmatch(last):
        return Role.CLUTTER
    if _PRIVATE.fullmatch(last):
        return Role.PRIVATE
    if not is_folder and _SOURCE.fullmatch(last):
        return Role.INPUT
    if _CHECKPOINTS.fullmatch(last) and "pretrained" not in name:
        return Role.OUTPUT
    if any(map(_DATA.fullmatch, folders)):
        return Role.INPUT
    if (_LOG_FOLDERS if is_folder else _LOG_FILES).fullmatch(last):
        return Role.CLUTTER
    if _DATA.fullmatch(last):
        return Role.INPUT
    if (_OUTPUT_FOLDERS if is_folder else _OUTPUT_FILES).fullmatch(last) or _PROGRESS.fullmatch(last):
        return Role.OUTPUT
    return Role.OUTPUT if not is_folder and is_weights(last) else Role.INPUT


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(PurePosixPath(name).name))


def holds_outputs(name: str, is_folder: bool) -> bool:
    """Whether jobs write there: it is an output, or a folder for logs."""
    is_for_logs = is_folder and _LOG_FOLDERS.fullmatch(PurePosixPath(name).name)
    return role_of(name, is_folder) is Role.OUTPUT or bool(is_for_logs and role_of(name, True) is Role.CLUTTER)


def is_given_as_input(name: str, option: str) -> bool:
    """Whether a command names the path to read it, as in `--init models/base.pt`, and not to write or resume it."""
    # A folder of models is as often one of downloads.
    parts, option = [part for part in _in_words(name).split("/") if part != "models"], _in_words(option)
    kinds = (_CHECKPOINTS, _PROGRESS, _OUTPUT_FOLDERS, _LOG_FOLDERS)
    is_a_runs = any(kind.fullmatch(part) for part in parts for kind in kinds)
    return bool(_INPUT_OPTION.fullmatch(option)) and not (is_a_runs or is_given_as_output(option))


def is_given_as_output(option: str) -> bool:
    """Whether what follows this option, or this redirection, is written to."""
    return bool(_OUTPUT_OPTION.fullmatch(_in_words(option)))


def _in_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
