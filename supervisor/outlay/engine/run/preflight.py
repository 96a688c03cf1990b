"""Refuses a run that can't work, before anything is spent on it."""

import os
from collections import Counter
from pathlib import Path

from outlay.engine.run.assembly import Services
from outlay.engine.worker.own_tools import delegate
from outlay.engine.worker.toolkit import is_built_in
from outlay.guards.permissions import SHELL, Permissions
from outlay.model.request import Conversation, Preamble, Request, text_blocks
from outlay.money import policy
from outlay.money.limits import limits_of
from outlay.spec.agents import agents_for
from outlay.spec.plan import Plan
from outlay.spec.settings import Code, Settings, identity_of, name_of
from outlay_protocol.budget import Amount, Budget, Limits
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSpec
from outlay_workers.sandbox import bubblewrap
from outlay_workers.sandbox.mounts import exposed_paths

_BRIEF_AND_NOTES = 200


def check_settings(
    settings: Settings, tools: list[ToolSpec], services: Services, code: Code
) -> None:
    for agent in agents_for(settings).values():
        services.gateway.tariffs(settings.price_of)(agent.model)
    permissions = Permissions(settings)
    permissions.require_known([*(tool.name for tool in tools), delegate.name])
    offered = [tool.name for tool in permissions.offered([*tools, delegate.spec])]
    if isinstance(settings.plan, Plan) and (fault := settings.plan.fault(offered)):
        raise UsageError(f"The plan can't be run: {fault}.")
    if any(not command.strip() for command in settings.checks):
        raise UsageError("A check is empty: give the command to run.")
    if settings.review_plan and not services.plan_reviewer:
        raise UsageError("Nobody is there to review the plan: use a terminal, or plan_reviewer=.")
    if settings.nats and not services.shared_caps:
        raise UsageError(f"This run uses NATS at {settings.nats['url']}: resume it with nats=.")
    # Format 1 knew each check by its name alone.
    brought = Counter(name for c in code.checks for name in {identity_of(c), name_of(c)})
    if missing := Counter(settings.python_checks) - brought:
        names = ", ".join(missing.elements())
        raise UsageError(f"This run has Python checks ({names}): resume it with them in checks=.")
    if settings.output_schema and not (code.output or settings.plan_only):
        raise UsageError("This run has a typed answer: resume it from Python with output=.")


def check_sandbox(settings: Settings, tools: list[ToolSpec]) -> None:
    """On NATS the shell runs elsewhere, and only checks run here."""
    workspace, offered = Path(settings.dir), Permissions(settings).offered(tools)
    has_shell = any(is_built_in(tool) and tool.name == SHELL for tool in offered)
    if not (settings.checks or (has_shell and not settings.nats)):
        return
    for entry in settings.expose:
        if entry.startswith("env:") and entry.removeprefix("env:") not in os.environ:
            raise UsageError(f"Can't expose {entry}: that variable is not set.")
        if not all(map(os.path.exists, exposed_paths([entry], workspace))):
            raise UsageError(f"Can't expose {entry}: there is nothing there.")
        for place in (
            each for each in exposed_paths([entry], workspace) if workspace in each.parents
        ):
            if not (target := place.resolve()).is_relative_to(workspace):
                raise UsageError(f"Can't expose {entry}, which is a link: give path:{target}.")
    try:
        if bwrap := bubblewrap.find_bubblewrap(workspace):
            bubblewrap.try_out(bwrap)
    except bubblewrap.SandboxError as error:
        raise UsageError(str(error)) from error


def limits(budget: Budget, settings: Settings, services: Services) -> Limits:
    models = {agent.model for agent in agents_for(settings).values()}
    return limits_of(budget, map(services.gateway.tariffs(settings.price_of), models))


def check_budget(
    task: str, limits: Limits, settings: Settings, tools: list[ToolSpec], services: Services
) -> None:
    """The budget must buy at least one call of a worker that takes the whole task."""
    agent, offered = agents_for(settings)["worker"], Permissions(settings).offered(tools)
    model = agent.model
    preamble = Preamble(model, agent.instructions, offered + [delegate.spec] * settings.delegate)
    prompt = Request(preamble, Conversation(), text_blocks([task])).most_input + _BRIEF_AND_NOTES
    tariff = services.gateway.tariffs(settings.price_of)(model)
    cost = tariff.worst(prompt, policy.LEAST_OUTPUT, caching=True)
    least = Amount(cost, prompt + policy.LEAST_OUTPUT).scaled(1 / (1 - policy.LARGEST_RESERVE))
    if part := limits.amount.lacks(least):
        needed = f"--usd {least.usd + 0.0005:.3f}" if part == "usd" else f"--tokens {least.tokens}"
        raise UsageError(f"The budget doesn't cover one call of {model}: give at least {needed}.")
