"""Research by two kinds of agent: cheap readers, and a writer. It needs a Claude key.

python examples/research.py
"""

from outlay import Agent, Budget, NotFound, Supervisor, tool

CORPUS = {
    "heat-pumps": "A heat pump costs 9,000 euros to fit, and 700 a year to run. It lasts 18 years.",
    "gas-boilers": "A gas boiler costs 3,000 euros to fit, and 1,300 a year to run. It lasts 15.",
    "grants": "A grant pays 30% of the cost of fitting a heat pump. There is none for boilers.",
}


@tool(effect="read")
def fetch(page: str) -> str:
    """Get the text of a page, by its name."""
    if page not in CORPUS:
        raise NotFound(f"There is no page {page!r}. The pages are {', '.join(CORPUS)}.")
    return CORPUS[page]


# The planner reads the descriptions, and picks an agent for each subtask.
AGENTS = {
    "reader": Agent(
        "Reads pages, and reports the facts in them.",
        instructions="Give exact figures, each with the name of its page.",
        model="claude-haiku-4-5",
        tools=["fetch"],
    ),
    "writer": Agent(
        "Weighs what the readers found, and writes the recommendation.",
        instructions="Write one paragraph for a homeowner. Name the page behind each figure.",
        tools=[],
    ),
}


def main() -> None:
    task = f"Is a heat pump or a gas boiler cheaper over 15 years? Use: {', '.join(CORPUS)}."
    result = Supervisor(tools=[fetch], agents=AGENTS).run_sync(task, Budget(usd=1))
    print(result.answer, end="\n\n")
    for use in result.models:
        print(f"{use.worker:<16} {use.model:<20} ${use.spent.usd:.4f}")


if __name__ == "__main__":
    main()
