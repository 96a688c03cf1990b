"""A table, for a caller that asks for one in place of JSON."""

from starlette.responses import Response

from outlay.service.responses import PRIVATE


class Csv(Response):
    media_type = "text/csv"

    def __init__(self, text: str) -> None:
        super().__init__(text, headers=PRIVATE)

    @classmethod
    def is_first_in(cls, accept: str) -> bool:
        return accept.partition(",")[0].partition(";")[0].strip().lower() == cls.media_type
