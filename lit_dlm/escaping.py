"""Models and data sets write anything. Wherever we show their text, it must stay text."""

import re
import textwrap

# Control characters but tab and newline, those that reverse the reading order, and lone surrogates.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def for_terminal(text: str) -> str:
    """With what a terminal would obey spelt out, such as `\\x1b`."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def for_markdown(text: str) -> str:
    """As an indented block of code, which no content can end."""
    return textwrap.indent(for_terminal(text), "    ", lambda _: True)


def for_table_cell(text: str) -> str:
    """Within one cell of a Markdown table."""
    return re.sub(r"[\\`*|<>\[\]&$]|(?<!\w)_", r"\\\g<0>", " ".join(for_terminal(text).split()))


def for_csv(text: str) -> str:
    """A spreadsheet would take some texts for formulas, unless they begin with an apostrophe."""
    text = for_terminal(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text


def from_csv(text: str) -> str:
    return text.removeprefix("'")
