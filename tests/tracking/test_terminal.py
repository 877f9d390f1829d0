import io
import logging

from rich.console import Console

from rlvr.tracking import terminal


def test_bars_show_on_a_terminal_and_text_stays_text(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(
        terminal,
        "console",
        Console(file=screen, force_terminal=True, markup=False, highlight=False, width=80),
    )
    shown = terminal.Terminal(5, 10)
    with terminal.logging_to(), shown.bars, shown.phase("rollout") as progress:
        progress(1, 4)
        shown.bars.refresh()
        logging.getLogger("rlvr").info("[/bold] \x1b[2J")
    output = screen.getvalue()
    assert "rollout" in output and "25%" in output and "50%" in output
    assert "[/bold] \\x1b[2J" in output
