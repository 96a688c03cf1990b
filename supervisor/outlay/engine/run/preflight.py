"""Refuses a run that can't work, before anything is spent on it."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from outlay.engine.outside.program import located
from outlay.engine.run.assembly import Services
from outlay.engine.worker.own_tools import delegate
from outlay.engine.worker.toolkit import is_built_in, why_withheld
from outlay.errors import BudgetTooSmall, Invalid
from outlay.guards.permissions import SHELL, Permissions
from outlay.model.blocks import attached_blocks, text_blocks
from outlay.model.request import Conversation, Preamble, Request
from outlay.money import policy
from outlay.money.limits import limits_of
from outlay.spec.plan import Plan
from outlay.spec.roles import agents_for
from outlay.spec.settings import Code, Settings, identity_of, name_of
from outlay_protocol.attachments import Attachment
from outlay_protocol.budget import Amount, Budget, Limits
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSpec
from outlay_workers import typed
from outlay_workers.sandbox import bubblewrap
from outlay_workers.sandbox.mounts import exposed_paths

_BRIEF_AND_NOTES = 200


def with_agents_on_offer(settings: Settings, tenant: str) -> Settings:
    withheld = {
        n: why for n, a in settings.agents.items() if (why := why_withheld(a, settings, tenant))
    }
    for subtask in settings.plan.subtasks if isinstance(settings.plan, Plan) else ():
        if why := withheld.get(subtask.agent or ""):
            raise Invalid(f"This run can't use the agent {subtask.agent}, because {why}.", "plan")
    offered = {name: agent for name, agent in settings.agents.items() if name not in withheld}
    return msgspec.structs.replace(settings, agents=offered) if withheld else settings


def check_settings(
    settings: Settings, tools: list[ToolSpec], services: Services, code: Code
) -> None:
    for model in settings.models:
        services.gateway.tariffs(settings.price_of)(model)
    permissions = Permissions(settings)
    known = [*(tool.name for tool in tools), delegate.name]
    permissions.require_known(known)
    offered = [tool.name for tool in permissions.offered([*tools, delegate.spec])]
    if isinstance(settings.plan, Plan) and (
        fault := settings.plan.fault(offered, (), settings.agents)
    ):
        raise UsageError(f"The plan can't be run: {fault}.")
    for name, agent in settings.agents.items():
        if agent.command:
            located(agent.command, settings.dir)
        for tool in {*(agent.tools or ())} - {*known}:
            raise UsageError(
                f"The agent {name} has {tool!r}, but the tools are: {', '.join(known)}."
            )
    _check_context(settings, {n: k for n, k in services.context_types.items() if n in offered})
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


def _check_context(settings: Settings, types: Mapping[str, Any]) -> None:
    for tool, kind in types.items():
        try:
            typed.from_json(msgspec.json.encode(settings.context).decode(), kind)
        except (msgspec.DecodeError, TypeError) as error:
            name = getattr(kind, "__name__", kind)
            raise UsageError(
                f"The tool {tool} needs context= of the type {name}: {error}"
            ) from error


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
        for place in exposed_paths([entry], workspace):
            if workspace in place.parents and not (target := place.resolve()).is_relative_to(
                workspace
            ):
                raise UsageError(f"Can't expose {entry}, which is a link: give path:{target}.")
    try:
        if bwrap := bubblewrap.find_bubblewrap(workspace):
            bubblewrap.try_out(bwrap)
    except bubblewrap.SandboxError as error:
        raise UsageError(str(error)) from error


def limits(budget: Budget, settings: Settings, services: Services) -> Limits:
    tariffs = map(services.gateway.tariffs(settings.price_of), settings.models)
    return limits_of(budget, tariffs, any_model=settings.account or settings.has_commands)


def least_budget(
    task: str,
    attachments: Sequence[Attachment],
    settings: Settings,
    tools: list[ToolSpec],
    services: Services,
    *,
    ample: bool = False,
) -> Amount:
    """That buys one call of a worker that takes the whole task: the shortest on the cheapest
    model or, if `ample`, one of useful length on its own.
    """
    output = policy.USEFUL_OUTPUT if ample else policy.LEAST_OUTPUT
    agent, offered = agents_for(settings)["worker"], Permissions(settings).offered(tools)
    offered += [delegate.spec] * settings.delegate
    user = attached_blocks(attachments) + text_blocks([task])
    request = Request(Preamble(agent.model, agent.instructions, offered), Conversation(), user)
    prompt = request.most_input + _BRIEF_AND_NOTES
    tariffs = services.gateway.tariffs(settings.price_of)
    models = agent.model, *settings.fallback * (not ample)
    cost = min(tariffs(model).worst(prompt, output, caching=True) for model in models)
    return Amount(cost, prompt + output).scaled(1 / (1 - policy.LARGEST_RESERVE))


def check_budget(limits: Limits, least: Amount, settings: Settings) -> None:
    if part := limits.amount.lacks(least):
        needed = round(least.usd + 0.0005, 3) if part == "usd" else getattr(least, part)
        raise BudgetTooSmall(settings.usual_worker_model, part, needed)
