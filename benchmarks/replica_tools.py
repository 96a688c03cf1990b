"""The tools file of the replicas under load."""

from outlay import ToolContext, tool


@tool(effect="irreversible")
def deliver(context: ToolContext, job: int) -> str:
    """Deliver a job's work."""
    with (context.workspace.parent.with_name("deliveries.txt")).open("a") as deliveries:
        deliveries.write(f"{job}\n")
    return "Delivered."
