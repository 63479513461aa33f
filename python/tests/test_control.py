"""The frames of docs/protocol.md, in the turns that a real daemon seldom takes."""

import errno
import json
import struct

import pytest

from aicache import _control

HEADER = struct.Struct("<4sHH8sIII")
SEND, POLL, MORE, PENDING, REPLY, UNKNOWN, REFUSED = range(1, 8)


def script(monkeypatch, *answers):
    """Answers each frame with the next (kind, message length, payload). Returns those it got."""
    frames, answers = [], list(answers)

    def ioctl(_, frame):
        magic, version, kind, exchange, offset, total, length = HEADER.unpack_from(frame)
        assert (magic, version, len(frame)) == (b"aicc", 1, 16383)
        frames.append((kind, offset, total, frame.raw[28 : 28 + length]))
        answer = answers.pop(0)
        if isinstance(answer, OSError):
            raise answer
        kind, total, payload = answer
        frame.raw = HEADER.pack(magic, 1, kind, exchange, 0, total, len(payload)) + payload

    monkeypatch.setattr(_control, "_ioctl", ioctl)
    return frames


@pytest.mark.parametrize("restart", [(UNKNOWN, 0, b""), OSError(errno.EIO, "killed")])
def test_a_long_request_is_sent_again_after_a_restart(monkeypatch, tmp_path, restart):
    more, body = (MORE, 0, b""), bytes(range(200)) * 100
    frames = script(
        monkeypatch,
        *(more, restart),
        *(more, (PENDING, 2, b"{}"), (REPLY, 9, b'{"ok"'), (REPLY, 9, b":42}")),
    )
    assert _control.request(str(tmp_path), {"op": "plan"}, body) == 42
    message = json.dumps({"op": "plan"}).encode() + b"\n" + body
    parts = [(SEND, at, len(message), message[at : at + 16355]) for at in (0, 16355)]
    assert frames == [*parts, *parts, (POLL, 0, 0, b""), (POLL, 5, 0, b"")]


@pytest.mark.parametrize(
    "answers, cause",
    [
        ([(REFUSED, 8, b"too long")], "too long"),
        ([(REPLY, 14, b'{"error":"no"}')], "no"),
        ([(UNKNOWN, 0, b"")] * 100, "keeps restarting"),
        ([(SEND, 0, b"")], "not one that this client knows"),
    ],
)
def test_a_failed_request_says_why(monkeypatch, tmp_path, answers, cause):
    script(monkeypatch, *answers)
    with pytest.raises(_control.Refused, match=cause):
        _control.request(str(tmp_path), {"op": "info"})


def test_another_filesystem_fails_the_call(tmp_path):
    with pytest.raises(OSError):
        _control.request(str(tmp_path), {"op": "info"})
