"""Reads shell text: its statements, by a parser, and the pieces of its words."""

import re
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_PIECE = re.compile(r"\\.|\$(?:[\d@*#?$!-]|[A-Za-z_]\w*)|`(?:\\.|[^`\\])*`|[\w/-]+|.", re.DOTALL | re.ASCII)
_OUTSIDE_QUOTES = re.compile(r"\$'(?:\\.|[^'\\])*'|'[^']*'|(?<=[ \t\n])(?<!\\ )#[^\n]*", re.DOTALL)
_CLOSERS = {'"': '"', "${": "}", "$(": ")", "<(": ")", "(": ")"}


def parse_as_typed(text: bytes) -> Node:
    return Parser(Language(tree_sitter_bash.language())).parse(text).root_node


def parse(script: str) -> Node:
    text = script.encode(errors="surrogateescape")
    root = parse_as_typed(text)

    def rewrite(found: re.Match[bytes]) -> bytes:
        """Work round the parser, which drops an escaped blank outside a word, and misreads `$1a` and `${a}b$c`."""
        holder = root.descendant_for_byte_range(found.start(), found.start() + 1) or root
        blank, name = found.groups()
        if blank and holder.child_count and holder.type not in ("string", "heredoc_body", "expansion"):
            return b"'%s'" % blank
        is_misread = holder.type == "$" and holder.parent and holder.parent.text != found[0]
        return b"${%s}" % name if name and is_misread else found[0]

    while (rewritten := re.sub(rb"\\([ \t])|\\.|\$\$|\$([\d@*]|[A-Za-z_]\w*)", rewrite, text)) != text:
        text, root = rewritten, parse_as_typed(rewritten)
    return root


def text_of(node: Node) -> str:
    return (node.text or b"").decode(errors="surrogateescape")


def line_of(node: Node) -> int:
    return node.start_point[0] + 1


def walk(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node.children)


def is_chain(node: Node) -> bool:
    """Whether it is `a && b`, perhaps redirected, where `a` is meant to succeed."""
    if node.type == "redirected_statement" and all(each.type == "file_redirect" for each in node.named_children[1:]):
        node = node.named_children[0]
    if node.type != "list" or node.children[1].type != "&&":
        return False
    return not re.search(r"(^|[|&]\s*)(\[|\(\(|(!|test|grep|command|type|which|hash)\s)", text_of(node.children[0]))


def variables_in(text: str) -> set[str]:
    """Find every name that `text` might read, and perhaps more. The script's arguments go by the name `@`."""
    arithmetic = " ".join(
        re.findall(r"\(\(.*\)\)|\$\{\w+(?:\[|:(?![-=+?])).*?\}|\$\[.*|\blet .*|\[\[.* -[elgn][qte] .*", text)
    )
    names = {*re.findall(r"\$\{?[#!]?([A-Za-z_]\w*)", text, re.ASCII), *re.findall(r"[A-Za-z_]\w*", arithmetic)}
    return names | {"@"} if re.search(r"\$\{?[1-9@*]|\$#|\$\{#\}|\b(shift|getopts)\b|\bfor \w+;? do", text) else names


def pieces(text: str, in_quotes: bool = False) -> Iterator[str]:
    """Cut text into whole quotations, expansions, escapes, comments and plain characters.

    The parser is not asked, because it misplaces the ends of these within a word.
    """
    at = 0
    while at < len(text):
        end = _end_of_piece(text, at, in_quotes)
        yield text[at:end]
        at = end


def words_in(text: str) -> list[list[str]]:
    """Cut a simple command, or an array's elements, into the pieces of each word."""
    words: list[list[str]] = [[]]
    for piece in pieces(text):
        if piece in (" ", "\t", "\n"):
            words.append([])
        elif piece != "\\\n" and (words[-1] or not piece.startswith("#")):
            words[-1].append(piece)
    return [word for word in words if word]


def has_braces(word: list[str]) -> bool:
    """Whether a word's pieces make a brace expansion, such as `a{b,c}`."""
    return bool(re.search(r"\{.*(,|\.\.).*\}", "".join(piece if len(piece) == 1 else "x" for piece in word)))


def _end_of_piece(text: str, at: int, in_quotes: bool) -> int:
    opener = next((each for each in _CLOSERS if text.startswith(each, at)), None)
    if opener is None or (in_quotes and opener in ("(", "<(")):
        found = (None if in_quotes else _OUTSIDE_QUOTES.match(text, at)) or _PIECE.match(text, at)
        assert found
        return found.end()
    at += len(opener)
    while at < len(text) and text[at] != _CLOSERS[opener]:
        at = _end_of_piece(text, at, opener == '"' or (in_quotes and opener == "${"))
    return at + 1
