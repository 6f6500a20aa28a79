"""A notice as JSON. Its `text` is for a chat's webhook, and reads alike in Slack's markup and in Markdown.

Slack and Mattermost act on keys such as `channel`, `type`, `props` and `attachments`, so none has such a name.
"""

import re
from dataclasses import replace

from phalanx.agent.node.secrets import Mask
from phalanx.agent.notices.events import RESTARTING, STALLED, STARTED, Notice
from phalanx.record import advice
from phalanx.record.files import Json, read_json
from phalanx.record.folder import Launch
from phalanx.record.outcome import State
from phalanx.record.words import counted, duration

_LONGEST_QUOTE = 600
_LOOKALIKES = str.maketrans("`<>@", "'\u2039\u203a\uff20")
_WITHIN_A_LINK = re.compile(r"(?<=:)(?=[^\s\d])|(?<=\w\.)(?=[^\W\d])|(?<=\])(?=\()")
_ZERO_WIDTH_SPACE = "\u200b"


def quoted(text: str) -> str:
    """Make one span of code in which nothing is a mention or a link.

    The span alone is not enough: both chats read <!channel> within code, and Slack links bare addresses there.
    """
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    if len(line) > _LONGEST_QUOTE:
        line = f"{line[:_LONGEST_QUOTE]} ..."
    return f"`{_WITHIN_A_LINK.sub(_ZERO_WIDTH_SPACE, line.translate(_LOOKALIKES)) or '-'}`"


def compose(launch: Launch, notice: Notice, mask: Mask) -> Json:
    header, cause, result = read_json(launch.run.header_file) or {}, notice.cause, notice.result
    described = cause and {key: getattr(cause, key) for key in ("kind", "message", "rank", "node", "host")}
    # Secrets are masked first, since quoting would change their spelling.
    theirs = {key: header.get(key, "") for key in ("name", "target")}
    theirs = mask.hide_in({**theirs, "cause": described, "reason": result and result.reason})
    if cause:
        cause = replace(cause, host=cause.host and quoted(theirs["cause"]["host"]))
    next_step = _next_step(notice._replace(cause=cause), launch.run.id)
    lines = [f"Run {launch.run.id} ({quoted(theirs['name'])}) on {quoted(theirs['target'])} {_what_happened(notice)}."]
    if cause:
        lines.append(f"Cause: {quoted(theirs['cause']['message'])}")
    if theirs["reason"]:
        lines.append(f"Reason: {quoted(theirs['reason'])}")
    lines.append(f"Next: {next_step}")
    if notice.left_out:
        lines.append(f"The rate limit left out {counted(notice.left_out, 'notice')} before this one.")
    return {
        "text": "\n".join(lines),
        "event": notice.event,
        "id": f"{launch.run.id}-{launch.number}-{notice.key}",
        "time": notice.time,
        "run": launch.run.id,
        "attempt": notice.attempt,
        "state": result and result.state,
        **theirs,
        "next_step": next_step,
        "left_out": notice.left_out,
    }


def _what_happened(notice: Notice) -> str:
    if notice.result:
        return "was cancelled" if notice.result.state is State.CANCELLED else str(notice.result.state)
    return {
        STARTED: f"has started attempt {notice.attempt}, after waiting {duration(round(notice.waited or 0))}",
        RESTARTING: f"is restarting after attempt {notice.attempt}",
        STALLED: "seems hung",
    }[notice.event]


def _next_step(notice: Notice, run_id: str) -> str:
    why = f"`phalanx why {run_id}`"
    if notice.event == STARTED:
        return f"`phalanx logs {run_id} --follow` shows its output."
    if notice.event == RESTARTING:
        return f"It goes on by itself. {why} shows the details."
    if notice.event == STALLED:
        return f"{why} shows the ranks' stacks, and `phalanx cancel {run_id}` frees the nodes."
    if notice.result and notice.result.state is State.SUCCEEDED:
        return f"`phalanx pull {run_id}` fetches its outputs."
    if notice.cause is None:
        return f"To go on, `phalanx resume {run_id}`."
    remedy = f"Fix the error, then `phalanx resume {run_id} --update-code`."
    # The advice is worded to follow the details, which `why` prints above it.
    step = (advice.next_step(notice.cause, run_id) or remedy).replace("the lines above", "those details")
    return f"{why} shows the details. {step}"
