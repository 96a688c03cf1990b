"""The web page, and the view of a run that it and the one-file report both draw."""

from outlay.web.page import routes
from outlay.web.views import View, view

__all__ = ["View", "routes", "view"]
