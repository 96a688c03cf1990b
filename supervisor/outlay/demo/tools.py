"""A depot's records, one tool of which really hangs."""

import re

from outlay_workers.tools import tool

PAGES = 24


@tool(effect="read", timeout=1)
def search_logs(pattern: str) -> list[str]:
    """Find the lines of the scanner's log that match a regular expression."""
    lines = ["scanner 4 offline 06:10 to 09:40", "label " + "0" * 64 + " unreadable"]
    return [line for line in lines if re.search(pattern, line)]


@tool(effect="read")
def ask_carrier(parcel: str) -> str:
    """Ask the carrier where a parcel is."""
    return f"Parcel {parcel} is in transit."


@tool(effect="read")
def read_deliveries(page: int) -> dict[str, object]:
    """Read one page of last week's deliveries."""
    parcels = range(20 * page, 20 * page + 20)
    rows = [{"parcel": n, "dock": n % 4 + 1, "late": n % 4 == 3} for n in parcels]
    return {"page": page, "pages": PAGES, "rows": rows}


TOOLS = [search_logs, ask_carrier, read_deliveries]
