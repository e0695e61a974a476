import os
import pty
import select
import subprocess

import pytest

from lockstep import Engine, SamplingParams, Stream
from tests.apps.commands import on, run, spawn, strict_json

GREEDY = "--temperature", 0, "--max-tokens", 6


@pytest.fixture
def prompts(monkeypatch):
    """The conversations that reach the engine."""
    seen, stream = [], Engine.stream
    monkeypatch.setattr(Engine, "stream", lambda *arguments: seen.append(arguments[1].messages) or stream(*arguments))
    return seen


def said(conversation):
    return [message["content"] for message in conversation if message["role"] != "assistant"]


def test_each_reply_sees_the_earlier_turns(model, engine):
    messages, expected = [{"role": "system", "content": "Hi"}], ""
    for text in ("The sea", "is cold"):
        messages.append({"role": "user", "content": text})
        reply = engine.generate(messages, SamplingParams(temperature=0, max_tokens=6)).text
        messages.append({"role": "assistant", "content": reply})
        expected += f"{reply}\n"
    outcome = run("chat", *model, *GREEDY, "--system", "Hi", stdin=b"The sea\r\n\r\nis cold")
    assert (outcome.status, outcome.out) == (0, expected)
    rows = run("chat", *model, *GREEDY, "--system", "Hi", "--json", stdin=b"The sea\nis cold").rows
    assert [row["text"] for row in rows] == [message["content"] for message in messages[2::2]]


def test_old_turns_are_dropped_but_not_the_system_message(model, prompts):
    outcome = run("chat", *model, *GREEDY, "--system", "Hi", stdin=b"".join(b"turn %d\n" % turn for turn in range(9)))
    assert outcome.status == 0 and "the context is full: dropped the oldest" in outcome.err
    system, *kept = said(prompts[-1])
    assert system == "Hi" and 0 < len(kept) < 9 and kept == [f"turn {turn}" for turn in range(9 - len(kept), 9)]


def test_a_terminal_session_survives_ctrl_c_and_a_long_message(model, prompts, monkeypatch):
    typed, next_chunk = ["one", "two", "x" * 500, "three", "/clear", "four"], Stream.__next__

    def interrupt_second_reply(stream):
        if said(prompts[-1])[-1] == "two":
            raise KeyboardInterrupt
        return next_chunk(stream)

    monkeypatch.setattr("lockstep.apps.cli.keyboard.typed_messages", lambda: typed)
    monkeypatch.setattr(Stream, "__next__", interrupt_second_reply)
    controller, terminal = pty.openpty()
    with open(terminal) as stdin:
        outcome = run("chat", *model, *GREEDY, stdin=stdin)
    os.close(controller)
    assert outcome.status == 0 and "cancelled" in outcome.err and "max_seq_len" in outcome.err
    assert [said(prompt) for prompt in prompts[-2:]] == [["one", "three"], ["four"]]


def test_a_paste_is_one_turn_and_help_is_not_sent_on_a_real_terminal(model, engine, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")  # This terminal does not say where its cursor is.
    controller, terminal = pty.openpty()
    pastes = [b"\x1b[200~one\rtwo\rthree\x1b[201~\r", b"one\rtwo\rthree\r", b"one\x1b\rtwo\x1b\rthree\r"]
    screen = b""
    with spawn("chat", *model, *GREEDY, "--json", stdin=terminal, stderr=terminal, stdout=subprocess.PIPE) as chat:
        try:
            steps = [
                b"/help\r",
                b"/typo\r",
                b"dropped\x03",
                *(keys for p in pastes for keys in (p, b"/clear\r")),
                b"\x04",
            ]
            for number, keys in enumerate(steps, 1):
                while screen.count(b"\x1b[?2004h") < number:  # Each prompt asks the terminal to mark pastes.
                    assert select.select([controller], [], [], 180)[0], screen
                    screen += os.read(controller, 4096)
                os.write(controller, keys)
            replies, _ = chat.communicate(timeout=60)
        finally:
            chat.kill()
            os.close(controller)
            os.close(terminal)
    assert chat.returncode == 0 and b"/clear forgets" in screen and b"no command /typo" in screen
    expected = engine.encode([{"role": "user", "content": "one\ntwo\nthree"}])
    assert [strict_json(line)["prompt_token_ids"] for line in replies.splitlines()] == [expected] * len(pastes)


def test_the_model_needs_no_flag(model):
    _, folder, *flags = model
    assert run("chat", folder, *flags, *GREEDY, stdin=b"/help\nHi").out == run("chat", *model, *GREEDY, stdin=b"Hi").out
    run("chat", "other", *model).refused("one model")


def test_refusals(model, glm):
    run("chat", *on(glm)).refused("no chat template")
    run("chat", *model, "--tensor-parallel").refused("standard input")
