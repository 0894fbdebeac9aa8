import io
import logging
import sys

from tqdm import tqdm

from winsum.console import write_stdout

logger = logging.getLogger("winsum.example")


def test_results_go_to_stdout_and_log_records_to_stderr(capsys):
    write_stdout("result")
    logger.debug("hidden")
    logger.info("100% of the status")
    logger.warning("value is %d", 3)
    logger.error("failure")
    assert capsys.readouterr() == (
        "result\n",
        "100% of the status\nwinsum: warning: value is 3\nwinsum: error: failure\n",
    )


def test_log_record_clears_and_redraws_progress_bar(capsys):
    with tqdm(total=2, file=sys.stderr, bar_format="BAR"):
        logger.info("status")
        assert capsys.readouterr().err == "\rBAR\r   \rstatus\n\rBAR"


def test_logging_ignores_closed_terminal(monkeypatch):
    class ClosedTerminal(io.StringIO):
        def write(self, text):
            raise OSError("input/output error")

    monkeypatch.setattr(sys, "stderr", ClosedTerminal())
    logger.info("status")
