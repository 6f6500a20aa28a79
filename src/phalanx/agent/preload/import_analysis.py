"""Reading a script for where its imports end, and for the imports that can be made ahead of their turn."""

import ast
import functools
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_PLAIN_CALLS = re.compile(
    r"print|int|float|str|bool|len|format|get|getenv|read|write|flush|close|Path|makedirs|mkdir"
    r"|join|dirname|abspath|exists|time|perf_counter|monotonic|sleep|now|strftime|getpid|gethostname|uuid4|mkdtemp"
)
"""These change nothing that a library sees at import."""
_MEETING_POINT = re.compile(r"""os\.environ(\[|\.setdefault\()'MASTER_(ADDR|PORT)'(\] =|,) '[\w.]+'\)?""")
_SETS_VARIABLE = re.compile(r"""(?:environ\[(?=.*\] *=[^=])|environ\.setdefault\(|putenv\()\s*["'](\w+)""")
_COMPILER_SETTING = re.compile(
    r"\b(?:TORCHDYNAMO|TORCHINDUCTOR|TORCH_COMPILE|TORCH_DYNAMO|TRITON|(?:AOT_?)?INDUCTOR)_\w*"
)
_CHANGES_IMPORTS = re.compile(
    r"environ(\[.*\] *=[^=]|\.(update|setdefault|pop|clear)| *\|=)|del .*environ|putenv|sys\.(path|modules)\b"
    r"|chdir|setaffinity|ctypes|importlib|\bexec\("
)


class Import(NamedTuple):
    module: str
    names: tuple[str, ...] = ()

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


_IMPORTS_OF_TRAIN = (Import("phalanx", ("train",)), Import("phalanx.train"))


class Source:
    def __init__(self, filename: str) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python has shown them once already.
                self._tree = ast.parse(Path(filename).read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            self._tree = ast.Module([], [])

    @functools.cached_property
    def last_line_of_opening(self) -> int:
        """The opening ends with the last import at the top level. One under an `if` must precede all definitions."""
        last, has_defined = 0, False
        for statement in self._tree.body:
            has_defined |= isinstance(statement, ast.FunctionDef | ast.ClassDef)
            if _is_import(statement) or _is_optional_import(statement):
                last = statement.end_lineno or last
            elif isinstance(statement, ast.Try | ast.With) or _is_main_guard(statement):
                last = _end_of_leading_imports(vars(statement)["body"]) or last
            elif isinstance(statement, ast.If) and not has_defined:
                last = _end_of_leading_imports(statement.orelse) or _end_of_leading_imports(statement.body) or last
        return last

    def needs_only_python(self) -> bool:
        """Tell whether it imports nothing but the standard library, so that a fork server would save no time."""
        return bool(self._tree.body) and all(
            each.package in sys.stdlib_module_names for each in _imports_in(self._tree)
        )

    def rest_of_opening(self, line: int, is_main: bool) -> Iterator[Import | None]:
        """Yield the imports from `line` on, and None for each statement that might change how a later one goes."""
        for statement in _flattened(self._tree.body, is_main):
            # An imported module runs to its end before the script's next import.
            if (statement.end_lineno or 0) < line or (is_main and statement.lineno > self.last_line_of_opening):
                continue
            if _is_import(statement):
                yield from _imports_in(statement)
            elif _is_optional_import(statement):
                yield from (each for tried in vars(statement)["body"] for each in _imports_in(tried))
                yield None
            elif not _is_plain(statement):
                yield None

    def imports_torch_next(self, line: int) -> bool:
        """Tell whether the script goes on to import torch, even in a function, with nothing before to change it."""
        has_torch = False
        for statement in self._tree.body:
            for each in _imports_in(statement):
                if each.package == "torch" or each in _IMPORTS_OF_TRAIN:
                    has_torch = True
                    if _is_import(statement):
                        return True
                elif each.package not in (*sys.stdlib_module_names, "numpy"):
                    return False
            may_run = (statement.end_lineno or 0) >= line or isinstance(statement, ast.FunctionDef | ast.ClassDef)
            if may_run and _CHANGES_IMPORTS.search(_MEETING_POINT.sub("", ast.unparse(statement))):
                return False
        return has_torch

    def attributes_of(self, name: str) -> tuple[str, ...]:
        found = (node for node in ast.walk(self._tree) if isinstance(node, ast.Attribute))
        return tuple(node.attr for node in found if isinstance(node.value, ast.Name) and node.value.id == name)


def variables_set_in(filenames: Iterable[str]) -> tuple[Counter[str], set[str]]:
    """Count where these files set each variable, and find the settings of torch's compiler that they name."""
    text = "\n".join(Path(each).read_text(errors="replace") for each in filenames if Path(each).is_file())
    return Counter(_SETS_VARIABLE.findall(text)), set(_COMPILER_SETTING.findall(text))


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _is_optional_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Try) and all(map(_is_import, statement.body))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _end_of_leading_imports(block: list[ast.stmt]) -> int | None:
    end = None
    for statement in block:
        if not _is_import(statement):
            break
        end = statement.end_lineno
    return end


def _flattened(block: list[ast.stmt], is_main: bool) -> Iterator[ast.stmt]:
    for statement in block:
        if isinstance(statement, ast.If) and _is_main_guard(statement):
            yield from statement.body if is_main else statement.orelse
        else:
            yield statement


def _imports_in(tree: ast.AST) -> Iterator[Import]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (Import(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield Import("." * node.level + (node.module or ""), tuple(alias.name for alias in node.names))


def _is_plain(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef):
        return not statement.decorator_list and all(map(_is_plain_node, ast.walk(statement.args)))
    return all(map(_is_plain_node, ast.walk(statement))) or bool(_MEETING_POINT.fullmatch(ast.unparse(statement)))


def _is_plain_node(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "open":
        # A file that is written anew may be a library's settings.
        return not node.keywords and all(re.fullmatch("'[ra]b?'", ast.unparse(mode)) for mode in node.args[1:2])
    if isinstance(node, ast.Call):
        return bool(_PLAIN_CALLS.fullmatch(getattr(node.func, "attr", None) or getattr(node.func, "id", "")))
    if isinstance(node, ast.Attribute | ast.Subscript):
        return isinstance(node.ctx, ast.Load)
    return not isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef | ast.AugAssign)
