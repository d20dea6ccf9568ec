"""`tritium chat`, through a pipe and at a terminal."""

import io
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from support.server import free_port, serving
from support.templates import forced_replies, save_with_template, template_source
from tritium.cli.main import run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_with_template(tmp_path_factory.mktemp("chat"), template_source("qwen3"))


@pytest.fixture(scope="module")
def site(model):
    with serving(model, api_key="secret") as site:
        yield site


@pytest.fixture
def chat(capsys, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def command(typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        return run(["chat", *map(str, flags)]), *capsys.readouterr()

    return command


def texts(site, prompts):
    return site.service.input_processor.tokenizer.batch_decode(prompts)


def test_a_conversation_has_its_system_prompt_and_its_turns_until_it_is_cleared(chat, site):
    flags = ["--url", f"{site.url}/v1", "--api-key", "secret", "--system", "Be brief."]
    with forced_replies(site, "<think>\nHm.\n</think>\n\nOne.", "Two.", "Three.") as prompts:
        status, out, err = chat("first\n\nsecond\n/clear\n/nothing\nthird\n/exit\nfourth\n", *flags)
    assert (status, out) == (0, "One.\nTwo.\nThree.\n")
    assert "Thinking: Hm." in err and "/nothing is no command" in err
    _, second, third = texts(site, prompts)
    assert second.index("Be brief.") < second.index("first") < second.index("One.") < second.index("second")
    assert "Be brief." in third and "first" not in third


def test_a_loaded_model_answers_as_its_server_does(chat, model, site):
    flags = ["--max-new-tokens", 5, "--temperature", 0, "--no-thinking"]
    status, out, err = chat("Hello\n", "--model", model, "--device", "cpu", *flags)
    assert (status, out) == chat("Hello\n", "--url", site.url, "--api-key", "secret", *flags)[:2]
    assert status == 0 and out.strip() and "the answer was cut" in err


def test_each_failure_is_one_line_that_names_its_cause(chat, site):
    reachable = ["--url", site.url, "--api-key", "secret"]
    for flags, expected_status, message in [
        ([], 2, "give --model"),
        (["--url", "ftp://127.0.0.1"], 2, "--url must be like"),
        (["--url", site.url, "--tp-size", 2], 2, "--tp-size is for loading a model"),
        (["--url", f"127.0.0.1:{free_port()}"], 1, "cannot reach a server"),
        (["--url", site.url], 1, "--api-key"),
        (["--url", f"{site.url}/elsewhere", "--api-key", "secret"], 1, "answered 404"),
        ([*reachable, "--system", "long " * 4000], 1, "tokens"),
    ]:
        status, out, err = chat("Hello\n", *flags)
        assert (status, out) == (expected_status, "")
        assert message in err and err.count("\n") == 1


def test_at_a_terminal_lines_can_be_edited_and_an_interrupt_only_stops_the_reply(site):
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "tritium", "chat", "--url", site.url, "--api-key", "secret"]
    screen = bytearray()

    def wait_for(text):
        while text not in screen:
            assert select.select([keyboard], [], [], 60)[0], screen
            screen.extend(os.read(keyboard, 4096))
        seen = screen[: screen.index(text) + len(text)]
        del screen[: len(seen)]
        return seen

    with (
        forced_replies(site, "Begun\x07." + " more" * 1000, "Done.") as prompts,
        subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as process,
    ):
        try:
            wait_for(b"> ")
            os.write(keyboard, b"world\x01hello \n")  # Ctrl-A goes to the line's start
            assert b"Begun. more" in wait_for(b"more")
            process.send_signal(signal.SIGINT)
            wait_for(b"(stopped)")
            site.assert_idle()
            wait_for(b"> ")
            os.write(keyboard, b"go\\\non\n")
            wait_for(b"Done.")
            wait_for(b"> ")
            os.write(keyboard, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    second = texts(site, prompts)[1]
    assert "hello world" in second and "go\non" in second
    assert 0 < second.count("more") < 1000
