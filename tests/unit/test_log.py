import logging
import sys

import pytest

from speedtune.system.log import logger


def test_messages_reach_stderr_and_the_users_handlers_as_plain_text(capsys, caplog):
    logger.info("100% of a\x1b[2J.jpg")
    logger.warning("careful")
    assert capsys.readouterr().err == "100% of a\\x1b[2J.jpg\nWarning: careful\n"
    assert caplog.messages == ["100% of a\\x1b[2J.jpg", "careful"]


@pytest.mark.parametrize(("level", "expected"), [(logging.NOTSET, "theirs: hello\n"), (logging.ERROR, "hello\n")])
def test_a_message_is_shown_once_when_the_user_logs_to_the_console(capsys, monkeypatch, level, expected):
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("theirs: %(message)s"))
    handler.setLevel(level)
    monkeypatch.setattr(logging.root, "handlers", [handler])
    logger.info("hello")
    assert capsys.readouterr().err == expected


def test_the_loggers_level_silences_progress(capsys, caplog):
    with caplog.at_level(logging.WARNING, "speedtune"):
        logger.info("hello")
    assert capsys.readouterr().err == ""
