"""The view of a run as one HTML file, which loads nothing and can send nothing."""

import base64
import hashlib
import json
import re

import msgspec

from outlay.store.journal import Journal
from outlay.web.page import LOCKED_DOWN, STATIC
from outlay.web.views import view

OPENING = '<!doctype html>\n<html lang="en" data-generator="outlay report">\n'
"""How every report starts, so that one can be told from any other file."""

_STYLESHEET = re.compile(r'rel="stylesheet" href="static/(.+?)"')
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(.+)";\n', re.MULTILINE)


async def report(journal: Journal, run_id: str) -> str:
    views = [await view(journal, run_id)]
    while views[-1].more:
        views.append(await view(journal, run_id, views[-1].seq))
    # In ASCII and with no "<", nothing in it can end the element or upset a terminal.
    data = json.dumps(msgspec.to_builtins(views), separators=(",", ":")).replace("<", r"\u003c")
    script = _with_imports("report.js", set())
    style = "".join(map(_read, _STYLESHEET.findall(_read("index.html"))))
    policy = f"{LOCKED_DOWN}; script-src {_hash(script)}; style-src {_hash(style)}"
    return f"""{OPENING}<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Outlay</title>
<style>{style}</style>
<script type="application/json" id="views">{data}</script>
<script type="module">{script}</script>
</head>
<body><noscript>This report needs JavaScript.</noscript></body>
</html>
"""


def _with_imports(name: str, included: set[str]) -> str:
    """A module after all that it imports. They share one scope, so their names must differ."""
    if name in included:
        return ""
    included.add(name)
    source = _read(name)
    imported = [_with_imports(each, included) for each in _IMPORT.findall(source)]
    return "".join(imported) + _IMPORT.sub("", source)


def _read(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
