"""Expands a script's words as far as its own text allows.

What only a running shell can know stays in a word as one private-use character, a placeholder for its source text.
"""

import ast
import copy
import operator
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from phalanx.agent.node.environment import RESERVED
from phalanx.job import shell

HEAD = frozenset({"MASTER_ADDR", "MASTER_PORT"})
"""The script's own values of these give way to Phalanx's, which only ranks know."""
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_TASK_IDS = ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID")
_FIRST_PLACEHOLDER = 0xF0000
_PLACEHOLDER = re.compile("([\U000f0000-\U000ffffd])")
_BREAK = "\U0010fffd"
_MOST_TEXT = 1024 * 1024
_VARIABLE = re.compile(
    r"\$\{?(?P<name>\w+|[@*#])(?P<all>\[[@*]\])?(?:(?P<how>:?[-=])(?P<default>.*)(?=\}))?\}?", re.DOTALL
)
_LISTS_NODES = r"scontrol show hostnames?( \S*NODELIST\S*)?"
_FIRST_NODE = re.compile(rf"{_LISTS_NODES} ?\| ?(head (-n ?|-)1|sed -n '?1p'?)|srun .*(-N ?|--nodes[= ])1 .*hostname.*")
_OWN_NODE = re.compile(r"hostname( -[sfi]| --(short|fqdn|ip-address))?|\$\{?(HOSTNAME|SLURMD_NODENAME)\}?")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


class Unknown(NamedTuple):
    source: str
    quoted: bool
    guess: str | None = None
    """Its value if the script were submitted from here, where that can be worked out."""


def is_literal(word: str) -> bool:
    return not _PLACEHOLDER.search(word)


class Expander:
    """Expands a script's words in order, and keeps track of the variables whose values are known before it runs."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str | None]) -> None:
        """`environment` is what the script would start with: the submitter's variables and Slurm's counts."""
        self._unknowns: dict[str, Unknown] = {}
        self._placeholders: dict[Unknown, str] = {}
        self._environment = dict(environment)
        self._has_many_nodes = environment.get("SLURM_NNODES") != "1"
        self._is_batch_shell = True
        self._node_lists: set[str] = set()
        self._guesses: dict[str, str | None] = {}
        self._built_from: dict[str, set[str]] = {}
        self._captured = 0
        self.captures: list[str] = []
        """Assignments that take an expansion's value once, where the script does. The reader collects them."""
        self.assigned: set[str] = set()
        self.exported = set(environment)
        self.ran_unseen_code = False
        self.hold_syntax: set[str] = set()
        """Variables whose values may have quotes or operators, which `bash -c` and `eval` would act on."""
        self.first_task = self.unknown("0", guess="0")
        """What a task's number is outside srun."""
        self.known = {"@": list(arguments)} | {name: [self.first_task] for name in _TASK_IDS}

    def words(self, text: str, is_command: bool = True) -> list[str]:
        """Expand a simple command. The assignments before it are not split."""
        words = []
        for pieces in shell.words_in(text):
            is_command = is_command and bool(ASSIGNMENT.match("".join(pieces)))
            expanded = self._expand(pieces, split=not is_command)
            words += [self._finished(word) for word in expanded.split(_BREAK) if word]
        return words

    def assign(self, name: str, text: str, adds: bool = False) -> list[str]:
        """Note an assignment, and return the variable's new value: one word, or an array's."""
        is_array, captured, before = text.startswith("("), self._captured, self.known.get(name)
        words = self.words(text[1:-1], is_command=False) if is_array else [self._whole(text)]
        lists_nodes = re.fullmatch(rf'[("\s]*(\$\(|`)\s*{_LISTS_NODES}[)`"\s]*', text)
        copied = re.fullmatch(r'[("\s]*\$\{?(\w+)(\[@\])?\}?[)"\s]*', text)
        is_node_list = lists_nodes or (copied and copied[1] in self._node_lists)
        if is_array and adds and before is None and not self._may_be_set(name):
            before = []
        self.forget([name])
        if is_node_list:
            self._node_lists.add(name)
        if adds and before is not None:
            words = [*before, *words] if is_array else ["".join(before[:1]) + words[0], *before[1:]]
        reads = self.variables_in(words)
        typed = shell.words_in(text[1:-1]) if is_array else []
        is_uncounted = any(shell.has_braces(each) or {"*", "?"} & set(each) for each in typed)
        is_uncounted = is_uncounted or (is_array and any("@" in each.source for each in self._entries(words)))
        if (adds and before is None) or is_uncounted or sum(map(len, words)) > _MOST_TEXT or name in HEAD:
            return words
        # Only a command line is worth looking into later.
        is_command_line = is_array or (re.search(r"\s", words[0]) and re.search(r"(^|\s)-|\.py\b|torchrun", words[0]))
        is_opaque = self._captured > captured and not is_command_line and not reads & HEAD
        if not is_opaque and name not in reads:
            self.known[name] = words
            for each in reads:
                self._built_from.setdefault(each, set()).add(name)
        elif not is_array:
            self._guesses[name] = self.guess(words[0])
        return words

    def variables_in(self, words: Sequence[str]) -> set[str]:
        """Find the variables that these words still depend on."""
        return {name for entry in self._entries(words) for name in shell.variables_in(entry.source)}

    def value_of(self, name: str) -> str:
        return self._whole(f"${{{name}}}")

    def can_read_again(self, word: str) -> bool:
        """Whether the parts of a command line that are not known can be taken for plain words."""
        needs_its_shell = re.search(rf"\$([-$0]|\w*{_PLACEHOLDER.pattern})", word)
        return not (needs_its_shell or self.variables_in([word]) & self.hold_syntax)

    def forget(self, names: Iterable[str]) -> None:
        """Note that these variables change. What was built from their present values is forgotten too."""
        changed = set(names)
        self.assigned |= changed
        self._node_lists -= changed
        self._guesses |= dict.fromkeys(changed)
        stale = changed - HEAD
        for name in changed | {name for each in stale for name in self._built_from.pop(each, ())}:
            if name in changed or stale & self.variables_in(self.known.get(name, [])):
                self.known.pop(name, None)

    def forget_all(self) -> None:
        self.ran_unseen_code = True
        self._guesses.clear()
        self.known = {name: words for name, words in self.known.items() if name in ("@", *_TASK_IDS)}

    def in_task(self, variables: Mapping[str, str]) -> "Expander":
        """Give the view of a shell that a task starts, which has only the exported variables and these."""
        inner = copy.copy(self)
        inner._is_batch_shell = False
        inner.known = {name: words for name, words in self.known.items() if name not in _TASK_IDS}
        if not self.ran_unseen_code:
            inner.known |= {name: [] for name in self.assigned - self.exported - RESERVED}
        inner.known |= {"@": []} | {name: [value] for name, value in variables.items() if name not in HEAD}
        return inner

    def unknown(self, source: str, quoted: bool = True, guess: str | None = None) -> str:
        if (entry := Unknown(source, quoted, guess)) not in self._placeholders:
            self._placeholders[entry] = placeholder = chr(_FIRST_PLACEHOLDER + len(self._placeholders))
            self._unknowns[placeholder] = entry
        return self._placeholders[entry]

    def source(self, words: Sequence[str]) -> str:
        """Write shell text that gives these words."""
        return " ".join("".join(map(self._source_of, filter(None, _PLACEHOLDER.split(word)))) or "''" for word in words)

    def guess(self, word: str) -> str | None:
        """Work out a word that is needed before the job runs, such as a count, as sbatch from here would give it."""
        parts = [entry.guess if (entry := self._unknowns.get(part)) else part for part in _PLACEHOLDER.split(word)]
        return None if None in parts else "".join(filter(None, parts))

    def number(self, word: str) -> int | None:
        text = (self.guess(word) or "").strip()
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None

    def _entries(self, words: Sequence[str]) -> list[Unknown]:
        return list(filter(None, map(self._unknowns.get, _PLACEHOLDER.findall("".join(words)))))

    def _source_of(self, part: str) -> str:
        if not (entry := self._unknowns.get(part)):
            return shlex.quote(part)
        return f'"{entry.source}"' if entry.quoted else entry.source

    def _finished(self, word: str) -> str:
        bare = word.replace("\0", "")
        entries = [self._unknowns.get(character) for character in bare]
        could_vanish = entries and all(entry and (not entry.quoted or "@" in entry.source) for entry in entries)
        return bare + self.unknown("", guess="") if could_vanish and bare != word else bare

    def _whole(self, text: str) -> str:
        return self._expand(["x", "=", *shell.pieces(text)], split=False)[2:].replace("\0", "")

    def _expand(self, pieces: list[str], split: bool) -> str:
        """Expand one typed word. Words end at _BREAK, and a NUL keeps a quoted, empty one alive."""
        if split and shell.has_braces(pieces):
            return self.unknown(self._as_typed("".join(pieces)), quoted=False)
        is_assignment = bool(ASSIGNMENT.match("".join(pieces)))
        parts = []
        for index, piece in enumerate(pieces):
            if piece == "~" and (index == 0 or (is_assignment and (index == 2 or pieces[index - 1] == ":"))):
                is_own = "".join(pieces[index + 1 : index + 2])[:1] in ("", "/", ":")
                parts.append(self._substitute("${HOME}", True) if is_own else self.unknown("~", quoted=False))
            elif piece.startswith("'"):
                parts.append("\0" + self._as_value(piece[1:-1], quoted=True))
            elif piece.startswith('"'):
                parts.append(self._in_quotes(piece[1:-1], split))
            elif piece.startswith(("$'", "<(")) or (split and piece in ("*", "?")):
                parts.append(self.unknown(piece, quoted=False))
            elif piece.startswith(("$", "`")) and len(piece) > 1:
                parts.append(self._substitute(piece, quoted=not split))
            elif piece != "\\\n":
                parts.append(self._as_value(piece.removeprefix("\\") or piece, quoted=not split))
        return "".join(parts)

    def _in_quotes(self, text: str, split: bool) -> str:
        parts = []
        for piece in shell.pieces(text, in_quotes=True):
            if piece.startswith(("$", "`")) and len(piece) > 1:
                parts.append(self._substitute(piece, quoted=True, keeps_words=split))
            elif piece.startswith('"'):  # Only within a default, as in "${a:-"b"}".
                parts.append(self._in_quotes(piece[1:-1], split))
            else:
                parts.append(self._as_value(re.sub(r'\\\n|\\([$`"\\])', lambda m: m[1] or "", piece), quoted=True))
        is_all_words = re.fullmatch(r"\$(@|\{(@|\w+\[@\])\})", text) or re.fullmatch(r"\$\{@:\d+\}", text)
        return "".join(parts) if is_all_words else "\0" + "".join(parts)

    def _as_value(self, text: str, quoted: bool) -> str:
        """Quote or unquote the expansions that `text` came from. Only its last use decides whether it is split."""

        def requoted(found: re.Match[str]) -> str:
            entry = self._unknowns.get(found[0])
            if entry and re.match(r"\$[{(]|`", entry.source) and "@" not in entry.source:
                return self.unknown(entry.source, quoted, entry.guess)
            return found[0]

        return _PLACEHOLDER.sub(requoted, text)

    def _substitute(self, text: str, quoted: bool, keeps_words: bool = False) -> str:
        """Expand a variable, a command's output or a sum. `keeps_words` leaves the elements of "$@" apart."""
        is_many = keeps_words and re.match(r"\$\{?(@|\w+\[@)", text)
        captured = self._captured
        words = self._value(text, quoted)
        if is_many and self._captured > captured:  # A variable could not keep them apart.
            return self.unknown(self._as_typed(text))
        if not quoted:
            fields = re.sub(r"[ \t\n]+", _BREAK, self._as_value(" ".join(words), quoted=False))
            return re.sub(r"[*?]", lambda found: self.unknown(found[0], quoted=False), fields)
        if is_many:
            # An element that is still to be split, as in ($X), may turn out to be no word at all.
            return _BREAK.join("\0" + word if is_literal(word) else word for word in words)
        return self._as_value(" ".join(words), quoted=True)

    def _value(self, text: str, quoted: bool) -> list[str]:
        command = " ".join(re.sub(r"^\$\(|^`|[)`]$", "", text).split()) if text.startswith(("$(", "`")) else ""
        first = re.fullmatch(r"\$\{(\w+)\[0\]\}", text)
        is_head = _FIRST_NODE.fullmatch(command) or (first and first[1] in self._node_lists)
        if is_head and (asked := re.search(r" (?:-w ?|--nodelist[= ])(\S+)", command)):
            is_head = self.variables_in([self._whole(asked[1])]) == {"MASTER_ADDR"}
        # The batch script itself runs on the first node.
        if self._is_batch_shell and (is_head or (self._has_many_nodes and _OWN_NODE.fullmatch(command or text))):
            return [self.unknown("${MASTER_ADDR}")]
        if (rest := re.fullmatch(r"\$\{@:([1-9]\d*)\}", text)) and "@" in self.known:
            return self.known["@"][int(rest[1]) - 1 :]
        if not (found := _VARIABLE.fullmatch("$PWD" if command == "pwd" else text)):
            return [self._capture(text, self._guess_output(command))]
        name, how = found["name"], found["how"]
        words = self._look_up(name, every=bool(found["all"]))
        if not how:
            return words if words is not None else [self._capture(text, None)]
        is_known = words is not None and all(map(is_literal, words))
        if words is not None and is_known and any(words):
            return words
        default = self._in_quotes(found["default"], False) if quoted else self._whole(found["default"])
        default = default.replace("\0", "")
        if is_known and how == ":-" and (quoted or not re.search(r"[\"'\\]", found["default"])):
            return [default]
        guess = self.guess(" ".join(words)) if words is not None else None
        guess = self.guess(default) if guess == "" else guess
        if how.endswith("="):
            self.forget([name])
            self._guesses[name] = guess
        return [self._capture(text, guess)]

    def _look_up(self, name: str, every: bool) -> list[str] | None:
        """Return None for what cannot stand as one plain variable."""
        if not name.isidentifier():
            if (arguments := self.known.get("@")) is None or name == "0" or not re.fullmatch(r"[@*#]|[0-9]{1,9}", name):
                return None
            if name == "#":
                return [str(len(arguments))]
            return arguments if name in "@*" else arguments[int(name) - 1 : int(name)]
        if name in self.known:
            first = self.known[name][:1]
            is_split = any(not entry.quoted for entry in self._entries(first))
            return self.known[name] if every else None if is_split else first
        if every:
            return None if self._may_be_set(name) else []
        is_slurms = name.startswith("SLURM") or name in ("HOME", "PWD")
        if name in self.assigned or name in HEAD or (self.ran_unseen_code and not is_slurms):
            return [self._reference(name, self._guesses.get(name))]
        return [self._reference(name, self._environment.get(name, None if is_slurms else ""))]

    def _may_be_set(self, name: str) -> bool:
        return name in self.assigned or name in self._environment or self.ran_unseen_code

    def _reference(self, name: str, guess: str | None) -> str:
        if name in ("RANDOM", "SRANDOM"):
            return self._capture(f"${{{name}}}", None)
        if name in RESERVED - HEAD:  # In a rank, the name means Phalanx's variable and not the script's.
            return self._capture(f"${{{name}}}", guess)
        return self.unknown(f"${{{name}}}", guess=guess)

    def _capture(self, text: str, guess: str | None) -> str:
        text = self._as_typed(text)
        if not self._is_batch_shell or shell.variables_in(text) & HEAD:
            return self.unknown(text, guess=guess)
        self._captured += 1
        self.captures.append(f"PHALANX_VALUE_{self._captured}={text}")
        return self.unknown(f"${{PHALANX_VALUE_{self._captured}}}", guess=guess)

    def _as_typed(self, text: str) -> str:
        """Put the sources back into text that is already shell."""
        return _PLACEHOLDER.sub(lambda found: self._source_of(found[0]).strip('"'), text)

    def _guess_output(self, command: str) -> str | None:
        if command.startswith("dirname ") and len(words := self.words(command)) == 2:
            path = self.guess(words[1])
            return path and (os.path.dirname(path) or ".")
        if not command.startswith(("(", "expr ")):
            return None
        text = re.sub(r"\$\{(\w+)\}|\$?([A-Za-z_]\w*)", r"${\1\2}", command.removeprefix("expr ").replace("\\", ""))
        numbers = self.guess(self._in_quotes(text, split=False).replace("\0", ""))
        try:
            return str(_calculate(ast.parse(numbers or "", mode="eval").body))
        except (SyntaxError, ValueError, ZeroDivisionError):
            return None


def _calculate(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, how, right) if type(how) in _OPERATORS:
            return _OPERATORS[type(how)](_calculate(left), _calculate(right))
    raise ValueError
