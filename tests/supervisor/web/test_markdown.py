"""The tree that the page draws an answer from."""

import pytest

from outlay.web.markdown import LONGEST_PARSED, Node, parsed

RAGGED_TABLE = "|a" * 140 + "\n" + "|-" * 140 + "\n" + "a\n" * 140 + "\n"


@pytest.mark.parametrize(
    "text",
    [
        ">" * 200 + " deep",
        "*a " * LONGEST_PARSED,
        RAGGED_TABLE * 100,
    ],
    ids=["deep", "long", "ragged tables"],
)
def test_what_would_be_vast_or_cut_short_is_shown_as_written(text):
    assert parsed(text) == [Node("p", [text])]


def test_no_words_are_dropped():
    table = "| a | b |\n|---|:-:|\n| pipe | `ls | wc` |"
    assert parsed(f"{table}\r\n\r\n[^1]: Note") == [Node("pre", [table]), Node("p", ["[^1]: Note"])]
    (quote,) = parsed("> | a | b |\n> |---|:-:|\n> | `ls \\| wc` |")
    assert [node.tag for node in quote.children] == ["table"]


def test_json_stays_exact_headings_skip_no_level_and_links_do_not_nest():
    assert parsed('{"a": "*b* \\\\"}') == [Node("pre", ['{"a": "*b* \\\\"}'])]
    assert [node.tag for node in parsed("### a\n###### b\n# c\n## d")] == ["h3", "h4", "h3", "h4"]
    link = Node("a", ["[Image: a]"], href="mailto:b")
    assert parsed("[![a](http://127.0.0.1/a)](mailto:b)") == [Node("p", [link])]
