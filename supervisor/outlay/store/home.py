"""Where Outlay keeps its state."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    return Path(os.environ.get("OUTLAY_HOME") or platformdirs.user_data_dir("outlay")).expanduser()
