import markdown
import pytest

from lit_dlm.escaping import for_markdown, for_terminal


def test_a_terminal_gets_no_command():
    assert for_terminal("a\x1b[2J\rb\x9b\u202e\ud800") == r"a\x1b[2J\rb\x9b\u202e\ud800"
    assert for_terminal("τ = 2\n\t日本語") == "τ = 2\n\t日本語"


@pytest.mark.parametrize("gap", ["\n", "\n\n", "\r", "\r\n\r\n", "\n```\n", "\x85", "\u2028"])
def test_markdown_shows_text_as_code(gap):
    html = markdown.markdown(for_markdown(f"a{gap}# <b>b</b> ![x](y.png)"), extensions=["fenced_code", "tables"])
    assert html.startswith("<pre><code>")
    assert html.count("<") == 4
