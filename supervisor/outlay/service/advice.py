"""What to do about a limit that keeps a run from going on, as far as this server allows."""

import time
from contextlib import suppress

import anyio

from outlay.engine.books.stops import EXPLANATIONS
from outlay.errors import Busy
from outlay.money.caps import Tenant, next_reset
from outlay.service.bodies import Advice
from outlay.service.limits import figure
from outlay.service.operations import Service
from outlay.state.run import RunState
from outlay.store.records import RunRecord
from outlay_protocol.budget import Budget
from outlay_protocol.errors import UsageError
from outlay_protocol.result import Result

_MONEY = ("usd", "tenant")
_PATIENCE_SECONDS = 2.0


async def on_stop(service: Service, record: RunRecord, result: Result) -> Advice | None:
    if not result.resume_command:
        return None
    tenant, limit = await _tenant(service, record.tenant), result.stop_reason
    if limit not in Budget.__struct_fields__:
        return _about_cap(tenant, result)
    total = record.budget_usd
    if limit != "usd":
        async with service.downloads.replaying:
            total = (await service.journal.state(record.run_id)).limits.total(limit)
    return _together(_about_total(service, result, total), _about_cap(tenant, result))


async def on_resume(service: Service, state: RunState, budget: Budget) -> Advice | None:
    """None if a resume with this budget may well get further."""
    if not (result := state.ended and state.ended.result) or not result.resume_command:
        return None
    about_cap, limit = _about_cap(await _tenant(service, state.tenant), result), result.stop_reason
    if limit not in Budget.__struct_fields__:
        return about_cap
    total = state.limits.total(limit)
    # A deadline that nobody stated starts afresh.
    is_new = limit == "deadline" and not budget.deadline
    if is_new or service.supervisor.limits(budget).total(limit) > total:
        return about_cap
    return _together(_about_total(service, result, total), about_cap)


async def _tenant(service: Service, name: str) -> Tenant | None:
    """A run can still be looked at while a shared cap is out of reach."""
    with suppress(Busy, UsageError), anyio.move_on_after(_PATIENCE_SECONDS):
        return await service.tenant(name)
    return None


def _about_total(service: Service, result: Result, total: float) -> Advice:
    part, cause = result.stop_reason, f"It stopped because {EXPLANATIONS[result.stop_reason]}."
    most = service.maximum.total(part)
    if total >= most:
        return Advice(
            f"{cause} This server's maximum for a run is {figure(part, most)}: ask the operator to"
            " raise that, or start a new run that follows this one.",
            needs_operator=True,
        )
    wanted = round(total + (result.shortfall.more if result.shortfall else total), 9)
    suggested = min(wanted if part in ("usd", "deadline") else round(wanted), most)
    hope = "would probably finish it" if wanted <= most else "is the most that this server allows"
    return Advice(f"{cause} A new total of {figure(part, suggested)} {hope}.", {part: suggested})


def _about_cap(tenant: Tenant | None, result: Result) -> Advice | None:
    if not tenant or tenant.usd is None:
        return None
    left = max(tenant.usd - tenant.spent_usd, 0)
    needed = result.shortfall.more if result.shortfall and result.stop_reason in _MONEY else 0
    if left and left >= needed:
        return None
    message = f"The tenant's cap of {figure('usd', tenant.usd)} a {tenant.per} has"
    message += f" only {figure('usd', round(left, 4))} left" if round(left, 4) else " nothing left"
    message += f", and the run needs about {figure('usd', needed)} more." if needed else "."
    resets_at = next_reset(tenant.per)
    when = time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(resets_at))
    message += f" Only the operator can raise the cap, which resets on {when}."
    return Advice(message, needs_operator=True, resets_at=resets_at)


def _together(about_total: Advice, about_cap: Advice | None) -> Advice:
    if not about_cap:
        return about_total
    message = f"{about_total.message} {about_cap.message}"
    return Advice(message, about_total.budget, True, about_cap.resets_at)
