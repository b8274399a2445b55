import sys

from tuner.cli.output import print_table

ROWS = [("[red]a", None), ("x" * 70, 12)]


def test_a_table_in_a_pipe_has_one_line_for_each_row(capsys):
    print_table(("Name", "Count"), ROWS)
    head, _, *lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines] == [["[red]a", "-"], ["x" * 70, "12"]]
    assert head.index("Count") == lines[0].index("-") == lines[1].index("12")


def test_a_table_is_folded_into_a_narrow_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("NO_COLOR", "1")
    print_table(("Name", "Count"), ROWS)
    out = capsys.readouterr().out
    assert "[red]a" in out and out.count("x") == 70 and "x" * 40 not in out
