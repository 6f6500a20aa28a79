"""Joining ranks that are at a debugger's prompt (`inside/debugger.py`) to those who attach (`debug_client.py`).

Both connect to a socket in the agent's private folder, so only the run's owner can.
"""

import asyncio
import contextlib
import itertools
import json
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from phalanx.agent.context import Context
from phalanx.agent.control import messages
from phalanx.agent.inside.debugger import socket_path
from phalanx.agent.launchers.base import Tell
from phalanx.agent.node import processes
from phalanx.agent.node.output import Output
from phalanx.record.breakpoints import Stop
from phalanx.record.files import Json

_MOST_BYTES = 256 * 2**20
"""The limit for one message, and for what is queued for a client that has stalled."""


@dataclass(eq=False)
class _Session:
    """One process, from a breakpoint until it continues."""

    writer: asyncio.StreamWriter
    pid: int
    rank: int | None
    output: Output | None
    stop: Stop | None = None
    """What the leader has been told. It is None while the process steps with nobody attached."""
    place: str = ""
    prompt: str | None = None
    """It is set while the process waits for a line."""
    can_interrupt: bool = False
    client: asyncio.StreamWriter | None = None
    unseen: list[str] = field(default_factory=list)

    def show(self, text: str) -> None:
        if self.client:
            _send(self.client, "output", text)
        else:
            self.unseen.append(text)

    def echo(self, lines: list[str]) -> None:
        """Show what the program itself prints, as when it is stepped over a `print`."""
        if self.client:
            self.show("".join(f"{line}\n" for line in lines))


class Breakpoints:
    """Serves one node in one attempt."""

    def __init__(self, context: Context, outputs: dict[int | None, Output], tell: Tell) -> None:
        self._context = context
        self._outputs = outputs
        self._tell = tell
        self._numbers = itertools.count(1)
        self._sessions: list[_Session] = []
        self._server: asyncio.AbstractServer | None = None

    async def listen(self) -> None:
        path = socket_path(str(self._context.socket_path))
        self._server = await asyncio.start_unix_server(self._serve, path, limit=_MOST_BYTES)

    def close(self) -> None:
        """Let every process that is at a prompt run on, and any that comes to one later."""
        if self._server:
            self._server.close()
        for session in self._sessions:
            self._dismiss(session, "is being stopped")
            session.writer.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(writer):
            incoming = _messages(reader)
            first: Json = await anext(incoming, {"type": "nothing"})
            if first["type"] == "rank" and self._server and self._server.is_serving():
                output = self._outputs.get(first["rank"]) or self._outputs.get(None)
                await self._serve_rank(_Session(writer, first["pid"], first["rank"], output), incoming)
            elif first["type"] == "attach":
                await self._serve_client(writer, first["number"], incoming)

    async def _serve_rank(self, session: _Session, incoming: AsyncIterator[Json]) -> None:
        self._sessions.append(session)
        last = ""
        async for message in incoming:
            last = message["type"]
            if last in ("continue", "quit"):
                break
            if session.output:
                session.output.drain()
            if last == "output":
                session.show(self._context.mask.hide_in(message["text"]))
            elif last == "prompt":
                self._on_prompt(session, message)
            elif last == "stepping":
                session.can_interrupt = False
                if not session.client:
                    self._report_resumed(session)
        self._sessions.remove(session)
        self._dismiss(session, {"continue": "runs on", "quit": "was quit"}.get(last, "has ended"))
        self._report_resumed(session, has_quit=last == "quit")

    def _on_prompt(self, session: _Session, message: Json) -> None:
        prompt: str = self._context.mask.hide_in(message["text"])
        session.prompt, session.place, session.can_interrupt = prompt, message["place"], message["can_interrupt"]
        if session.client:
            _send(session.client, "prompt", prompt)
        elif session.stop is None:
            session.stop = Stop(self._context.node, next(self._numbers), session.rank, session.place)
            self._tell(messages.AtBreakpoint(session.stop._asdict(), self._context.launch.run.id))

    async def _serve_client(self, client: asyncio.StreamWriter, number: int, incoming: AsyncIterator[Json]) -> None:
        session = next((each for each in self._sessions if each.stop and each.stop.number == number), None)
        if session is None or session.stop is None:
            _send(client, "refused", "that rank no longer waits")
            return
        # The newcomer wins, since the other may be behind a link that has dropped without a word.
        self._dismiss(session, "was taken over from another terminal")
        session.client = client
        _send(client, "notice", f"attached to {session.stop.who} at {session.place}; c continues, Ctrl-D detaches")
        session.show("".join(session.unseen))
        session.unseen.clear()
        if session.output:
            session.output.listeners.append(session.echo)
        if session.prompt is not None:
            _send(client, "prompt", session.prompt)
        async for message in incoming:
            if session.client is not client:
                break
            if message["type"] == "line" and session.prompt is not None:
                session.prompt = None
                _send(session.writer, "line", message["text"])
            elif message["type"] == "interrupt" and session.prompt is not None:
                pass  # The command has ended meanwhile.
            elif message["type"] == "interrupt" and session.can_interrupt:
                session.can_interrupt = False
                processes.send([session.pid], signal.SIGINT)
            else:
                break
        if session.client is client:
            self._detach(session)

    def _detach(self, session: _Session) -> None:
        again = f"`phalanx debug {self._context.launch.run.id}` attaches again"
        if session.prompt is None:
            self._dismiss(session, f"is still busy; once it stops, {again}")
            self._report_resumed(session)
        elif session.stop:
            self._dismiss(session, f"waits on; {again}")
            session.stop = session.stop._replace(place=session.place, times_left=session.stop.times_left + 1)
            self._tell(messages.AtBreakpoint(session.stop._asdict(), self._context.launch.run.id))

    def _dismiss(self, session: _Session, what: str) -> None:
        if session.client and session.stop:
            _send(session.client, "end", f"{session.stop.who} {what}")
            session.client.close()
            session.client = None
            if session.output:
                session.output.listeners.remove(session.echo)

    def _report_resumed(self, session: _Session, has_quit: bool = False) -> None:
        if session.stop:
            self._tell(messages.LeftBreakpoint(session.stop.number, has_quit))
            session.stop = None


async def _messages(reader: asyncio.StreamReader) -> AsyncIterator[Json]:
    with contextlib.suppress(OSError, ValueError):
        async for line in reader:
            yield json.loads(line)


def _send(writer: asyncio.StreamWriter, kind: str, text: str) -> None:
    if not writer.is_closing() and writer.transport.get_write_buffer_size() < _MOST_BYTES:
        writer.write(json.dumps({"type": kind, "text": text}).encode() + b"\n")
