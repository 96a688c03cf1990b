"""The web page and the report in Chromium, against a real server and a scripted model."""

import re
import threading

import pypdfium2
import pytest
from playwright.sync_api import expect

from outlay import Agent, Budget, ToolContext, tool
from outlay.demo import script as demo
from outlay.demo.tools import TOOLS as DEMO_TOOLS
from outlay.spec.approvals import Decision
from outlay.testing import Reply, ScriptedModel, call
from outlay_workers.builtins import write_file
from support.page_rig import (
    DISGUISED,
    MARKUP,
    PHONE,
    SPELLED_OUT,
    Gate,
    assert_accessible,
    assert_fits,
    assert_stayed_text,
    expect_status,
    fetch,
    look_again,
    open_everything,
    open_report,
    press,
    region,
    start,
)


def test_a_run_is_started_watched_approved_and_answered(page, serve):
    paid = []

    @tool(effect="irreversible")
    def pay(to: str, usd: int) -> str:
        """Send money."""
        paid.append((to, usd))
        return "Sent."

    answer = f"{MARKUP} {DISGUISED}"
    gate = Gate([call("fetch", number=1), call("pay", to=DISGUISED, usd=5), answer])
    site = serve(ScriptedModel(gate), tools=[fetch, pay])
    site.open(page)
    expect(page.get_by_text("No runs yet.")).to_be_visible()
    assert page.url == site.url
    start(page, f"Pay the bill {MARKUP} {DISGUISED}")

    expect_status(page, "running")
    expect(page.locator(".bar[data-key=model]")).to_have_count(1)
    gate.passes.release()
    expect(page.locator(".bar[data-key=model]")).to_have_count(2)
    gate.passes.release(2)
    expect_status(page, "needs approval")
    expect(region(page, "Needs approval")).to_contain_text(r'"to": "pay \u202eevil\u001b[2J"')
    assert page.title().startswith("Needs approval")
    assert_accessible(page)
    page.get_by_label("Reason").fill("Only this once.")
    page.get_by_label("Reason").press("Enter")
    page.keyboard.press("Tab")
    with page.expect_event("requestfinished"):
        look_again(page)
    assert not [url for url in page.requested if "/approvals/" in url]
    page.keyboard.press("Enter")

    expect_status(page, "completed")
    assert paid == [(DISGUISED, 5)]
    assert "Only this once." in str(site.model.requests[-1].messages)
    assert page.locator(".bar[data-key=wait]").count() >= 1
    expect(page.locator(".totals b").first).to_have_text(f"${site.model.usd:.4f}")
    expect(page.locator(".tenant")).to_contain_text(f"${site.model.usd:.4f}")
    assert_stayed_text(page)

    page.get_by_role("link", name="Outlay").click()
    expect(region(page, "Runs")).to_contain_text(f"{MARKUP} {SPELLED_OUT}")
    assert [url for url in page.requested if not url.startswith(site.url)] == []
    assert [url for url in page.requested if site.token in url.partition("#")[0]] == []


def test_a_draft_is_shown_and_taken_back_and_the_run_is_followed_up(page, serve):
    gate = Gate([None] * 3)
    drafts = iter([f"Perhaps {MARKUP} {DISGUISED}", "It is marmalade.", "Oranges."])

    async def respond(request):
        if "submit_verdict" in request.tools or "not accepted" in " ".join(request.notes):
            await gate(request)
        return None if "submit_verdict" in request.tools else next(drafts)

    site = serve(ScriptedModel(respond, verdicts=["Be sure."]), tools=[fetch], verify=True)
    site.open(page)
    file = {"name": "<b>jar.txt", "mimeType": "text/plain", "buffer": b"marmalade"}
    page.get_by_label("Attach").set_input_files(file)
    start(page, "What is in the jar?")
    expect(region(page, "Answer")).to_have_text(f"AnswerdraftPerhaps {MARKUP} {SPELLED_OUT}")
    expect(page.locator(".heading .files")).to_have_text("Attached: <b>jar.txt")
    assert "marmalade" in site.model.requests[0].opening
    assert region(page, "Follow up").count() == 0
    gate.passes.release()
    expect(region(page, "Answer")).to_have_count(0)
    gate.passes.release(2)
    expect_status(page, "completed")
    expect(region(page, "Answer").locator(".markdown")).to_have_text("It is marmalade.")

    first = page.url.rpartition("=")[2]
    page.get_by_label("Next message").fill("Made of what?")
    press(page, "Send follow-up")
    expect(region(page, "Answer")).to_contain_text("Oranges.")
    assert "It is marmalade." in str(site.model.requests[-1].messages)
    page.get_by_role("link", name=first).click()
    expect(page.locator("h1")).to_have_text("What is in the jar?")


def test_always_is_offered_unless_the_tool_asks_each_time(page, serve):
    @tool(ask=True)
    def pay() -> str:
        """Send money."""
        return "Sent."

    writes = [call("write_file", path=name, content="a") for name in "ab"]
    model = ScriptedModel([*writes, call("pay"), "Done."])
    serve(model, tools=[write_file, pay], autonomy="ask").open(page)
    start(page, "Write and pay.")
    press(page, "Always approve")
    expect(region(page, "Needs approval")).to_contain_text("asks to call pay")
    expect(region(page, "Needs approval").get_by_role("button")).to_have_text(["Approve", "Deny"])


def test_an_edit_is_shown_as_its_whole_diff_and_can_be_denied(page, serve, tmp_path):
    content = "".join(f"line {number}\n" for number in range(1_000))
    model = ScriptedModel([call("write_file", path="notes.txt", content=content), "Left it."])
    serve(model, tools=[write_file], autonomy="ask").open(page)
    start(page, "Write the notes.")
    expect(page.locator(".question [data-sign='+']").last).to_have_text("+line 999")
    page.get_by_label("Reason").fill("Too long.")
    press(page, "Deny")

    expect_status(page, "completed")
    assert "Too long." in str(model.requests[-1].last_results)
    assert not list(tmp_path.rglob("notes.txt"))


def test_a_decision_that_came_second_is_said_not_to_count(page, serve):
    model = ScriptedModel([call("write_file", path="a.txt", content="a"), "Done."])
    site = serve(model, tools=[write_file], autonomy="ask")
    site.open(page)
    start(page, "Write it.")
    expect_status(page, "needs approval")

    def beaten_to_it(route):
        site.do(site.supervisor.decide, route.request.url.rpartition("/")[2], Decision(True))
        route.continue_()

    page.route("**/approvals/*", beaten_to_it)
    press(page, "Deny")
    expect_status(page, "completed")
    expect(page.get_by_role("alert")).to_contain_text("Your answer did not count")
    press(page, "Dismiss")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_update_leaves_the_reader_where_they_were(page, serve):
    gate = Gate([call("fetch", number=number) for number in range(9)])
    serve(ScriptedModel(gate), tools=[fetch]).open(page)
    page.set_viewport_size(PHONE)
    start(page, "Read on.")
    gate.passes.release()
    expect(page.locator(".bar[data-key=model]")).to_have_count(2)
    page.locator(".lane-name").press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".result")).to_contain_text("page 0")
    instruction = page.get_by_label("Instruction")
    instruction.fill("Skip the")
    page.evaluate("scrollTo(0, 400)")

    gate.passes.release(2)
    expect(page.locator(".bar[data-key=model]")).to_have_count(4)
    assert page.evaluate("scrollY") == 400
    expect(page.locator(".result")).to_contain_text("page 0")
    page.keyboard.type(" index.")
    expect(instruction).to_have_value("Skip the index.")
    assert_fits(page)


def test_a_run_is_steered_cancelled_and_resumed_with_more_money(page, serve):
    gate = Gate([call("fetch", number=1), "Done in French."])
    site = serve(ScriptedModel(gate), tools=[fetch])
    run = site.begin("Read it.")
    site.open(page, run.id)
    expect(page.locator(".bar")).to_have_count(1)
    page.get_by_label("Instruction").fill("Answer in French.")
    press(page, "Steer")
    expect(region(page, "Turns")).to_contain_text("Instruction: Answer in French.")
    expect(page.locator(".pending li")).to_have_text(["pendingAnswer in French."])
    press(page, "Cancel run")
    held = page.get_by_role("alert").inner_text()
    press(page, "Keep running")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.locator("button.lane-name").click()
    press(page, "Cancel this worker")
    press(page, "Cancel anyway")
    expect_status(page, "cancelled")
    lost = f"${site.do(run.result).spent.unconfirmed_usd:.4f}"
    assert f"as unconfirmed. That is up to {lost} now." in held
    for shown in (".totals .split", ".tenant", ".turns > details > summary"):
        expect(page.locator(shown)).to_contain_text(f"{lost} unconfirmed")
    expect(page.locator("path.unconfirmed")).to_have_count(1)

    page.get_by_label("Instruction for").fill("Be brief.")
    page.get_by_label("New total").fill("99")
    press(page, "Resume")
    expect(page.locator(".resume output")).to_contain_text("maximum")
    page.reload()
    expect(page.locator(".pending .prose")).to_have_text(["Answer in French.", "Be brief."])
    page.get_by_label("New total").press_sequentially("2,5")
    gate.passes.release(5)
    press(page, "Resume")
    expect_status(page, "completed")
    expect(page.locator(".totals dd").first).to_contain_text("of $2.5000")
    expect(page.locator(".pending li")).to_have_count(0)
    said = str(site.model.requests[-1].messages)
    assert (said.count("Answer in French."), said.count("Be brief.")) == (1, 1)


def test_it_asks_for_a_token_and_rides_out_a_lost_connection(page, serve):
    site = serve(ScriptedModel(["Done."]))
    site.do(site.supervisor.tenants.set, "default", usd=25, per="day")
    headers = page.goto(site.url.removesuffix("/")).headers
    assert headers["content-security-policy"].startswith("default-src 'none'")
    page.get_by_label("Token").fill("wr\u00f6ng\u2026")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("That token was not accepted.")
    expect(region(page, "Sign in")).to_contain_text("outlay token create")
    assert_accessible(page)
    page.get_by_label("Token").fill(f" <{site.url}#token={site.token}>. ")
    expect(page.get_by_role("alert")).to_have_count(0)
    press(page, "Sign in")
    expect(page.locator(".tenant")).to_contain_text("of $25.0000 today")

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    page.route("**/runs", lose_the_answer, times=1)
    start(page, "Only once.")
    expect(page.locator(".start output")).to_have_text("The service gave no answer. Try again.")
    page.route("**/view?*", lambda route: route.abort(), times=1)
    press(page, "Start run")
    expect(page.get_by_role("alert")).to_contain_text("Trying again")
    look_again(page)
    expect_status(page, "completed")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert len(site.do(site.supervisor.journal.runs)) == 1

    tab = page.context.new_page()
    tab.goto(page.url)
    expect_status(tab, "completed")
    page.goto(f"{site.url}#run=unknown")
    expect(page.get_by_role("alert")).to_contain_text("no such run")
    press(page, "Sign out")
    expect(tab.get_by_label("Token")).to_be_visible()
    assert page.evaluate("localStorage.length") == 0
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()


def test_the_shares_agree_with_the_ledger_through_loans_and_delegation(page, serve):
    reading = [call("fetch", number=number) for number in range(130)]
    script = {
        "Read it all": [*reading, "Read."],
        "Hand it on": [call("delegate", goal="Read a part"), "Handed on."],
        "Read a part": [*reading[:30], "Part read."],
    }
    plan = [{"id": "all", "goal": "Read it all"}, {"id": "boss", "goal": "Hand it on"}]
    plan.append({"id": "idle", "goal": "Rest", "weight": 200})
    site = serve(ScriptedModel(script, plan=plan), tools=[fetch], verify=True)
    result = site.run("Read.", Budget(usd=3, steps=200))
    assert all(subtask.borrowed.usd for subtask in result.subtasks[:2])
    site.open(page, result.run_id)
    expect_status(page, "completed")
    assert sum("/view" in url for url in page.requested) > 1

    for unit, part in (("Money", "usd"), ("Steps", "steps"), ("Tool calls", "tool_calls")):
        press(page, unit)
        for subtask in result.subtasks:
            row = page.locator("tr", has=page.get_by_role("rowheader", name=subtask.id))
            cells = row.locator("td").all_inner_texts()
            shown = [float(re.sub("[$,]", "", c)) if c[-1].isdigit() else 0 for c in cells]
            sums = (subtask.allocated, subtask.borrowed, subtask.spent, subtask.reclaimed)
            assert shown == pytest.approx([getattr(each, part) for each in sums], abs=0.000_051)
    press(page, "Money")
    page.get_by_text("Every move").click()
    expect(page.locator(".moves")).to_contain_text("pool → all (borrowed)")
    expect(page.locator(".moves")).to_contain_text("boss → boss/1")
    loans = page.locator(".moves li", has_text="pool → all (borrowed)").locator(".sums")
    steps = re.findall(r"(\d+) step", " ".join(loans.all_inner_texts()))
    assert sum(map(int, steps)) >= result.subtasks[0].borrowed.steps > 0


def test_an_outage_is_shown_while_it_lasts_and_a_missing_verdict_afterwards(page, serve):
    down = threading.Event()
    down.set()
    model = ScriptedModel(lambda request: Reply(MARKUP, status=529) if down.is_set() else "Talk.")
    site = serve(model, verify=True, plan=False)
    site.open(page, site.do(site.supervisor.start, "Do it.").id)
    notice = page.locator("section", has=page.get_by_text("Waiting for the model", exact=True))
    expect(notice).to_contain_text(f"answered 529 ({MARKUP})")
    expect(page.locator(".bar[data-key=wait]").first).to_be_visible()
    expect(page.locator(".mark [data-key=warning]")).to_have_count(1)
    clock = page.locator(".totals b").last
    expect(clock).not_to_have_text(clock.inner_text())
    down.clear()
    expect_status(page, "completed")
    expect(notice).to_have_count(0)
    expect(page.get_by_text("The verifier gave no verdict on the answer")).to_be_visible()


def test_the_report_shows_a_whole_run_from_a_file(page, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "LATENCY", 0.02)
    site = serve(demo.model(), tools=DEMO_TOOLS, isolation="process")
    result = site.run(demo.TASK, demo.BUDGET)
    file = open_report(page, site, result.run_id, tmp_path)

    expect_status(page, "partial: stuck")
    link = page.get_by_role("link", name="Trace in Jaeger")
    expect(link).to_have_attribute("href", f"http://localhost:16686/trace/{result.trace_id}")
    expect(page.locator(".graph path")).to_have_count(2)
    logs, _, deliveries, cause = (node.bounding_box() for node in page.locator(".node").all())
    assert logs["x"] == deliveries["x"] < cause["x"] - logs["width"]
    expect(page.locator(".bar[data-key=model]")).to_have_count(result.spent.steps)
    lane = page.locator(".lane", has=page.get_by_role("link", name="Killed, because search_logs"))
    lane.locator(".bar[data-key=tool]").first.click()
    expect(page.locator(".result")).to_contain_text("It ran past its limit")
    assert page.locator("form").count() == 0
    assert page.requested == [file.as_uri()]

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light

    sheets = list(pypdfium2.PdfDocument(page.pdf()))
    printed = " ".join(" ".join(each.get_textpage().get_text_range() for each in sheets).split())
    assert " ".join(result.answer.split()[-5:]) in printed
    assert "is in transit" in printed  # In a turn that was never opened.
    timeline = next(each for each in sheets if "Timeline" in each.get_textpage().get_text_range())
    pixels = {colour: n for n, colour in timeline.render().to_pil().getcolors(10**6)}
    assert pixels[0x35, 0xA9, 0x8C] > 100  # The third worker's bars.


def test_the_report_shows_agents_a_fallback_and_fees(page, serve, tmp_path, monkeypatch):
    @tool(effect="read", max_usd=0.05)
    def search(context: ToolContext, says_cost: bool) -> str:
        """Search, for a fee."""
        if says_cost:
            context.charge(usd=0.02)
        return "Found."

    def respond(request):
        if "submit_plan" in request.tools:
            return None
        if "opus" in request.model:
            return Reply(status=529)
        searches = [call("search", says_cost=says) for says in (True, False)]
        return [*searches, "Read."][request.turn] if "haiku" in request.model else "Done."

    monkeypatch.setattr("outlay.engine.worker.fallback.PATIENCE", 0)
    plan = [{"id": "look", "goal": "Look it up", "agent": "reader"}, {"id": "sum", "goal": "Sum"}]
    model = ScriptedModel(respond, plan=plan)
    agents = {"reader": Agent("Reads.", model="claude-opus-4-5")}
    site = serve(model, tools=[search], agents=agents, fallback=["claude-haiku-4-5"])
    first = site.run("Hello.", plan=False).run_id
    result = site.run("Find it.", follows=first, plan=True, attachments=[("clue.txt", b"x")])
    open_report(page, site, result.run_id, tmp_path)

    expect(page.locator(".heading")).to_contain_text(f"Follows {first}")
    expect(page.locator(".heading .files")).to_have_text("Attached: clue.txt")
    expect(page.locator(".node .agent")).to_have_text("reader")
    open_everything(page)
    turns = region(page, "Turns")
    expect(turns).to_contain_text("Falls back to claude-haiku-4-5")
    expect(turns).to_contain_text("Paid $0.0200 for search")
    expect(turns.locator(".pill", has_text="claude-haiku-4-5")).to_have_count(3)
    expect(turns.locator(".pill", has_text=site.supervisor.settings.model)).to_have_count(0)
    expect(page.locator(".split")).to_contain_text("$0.0500 unconfirmed")
    look = result.subtasks[0]
    cells = page.locator("tr", has_text="look").locator("td")
    shown = (page.locator(".totals b").first, cells.nth(0), cells.nth(2), cells.nth(3))
    sums = (result.spent, look.allocated, look.spent, look.reclaimed)
    assert [float(each.inner_text().lstrip("$")) for each in shown] == pytest.approx(
        [each.usd for each in sums], abs=0.000_051
    )
    assert page.locator(".totals .meter").first.evaluate(
        "({ style }) => style.getPropertyValue('--held') === style.getPropertyValue('--used')"
    )


def test_text_stays_text_in_the_report_and_fits_a_phone(page, serve, tmp_path):
    text, name = f"{MARKUP} {DISGUISED} {'w' * 300}", "<b>__proto__" + "w" * 50
    plan = [{"id": name, "goal": text}, {"id": "constructor", "goal": "Go on.", "after": [name]}]

    def respond(request):
        if "submit_plan" in request.tools:
            return None
        first = request.tools and not request.turn
        return Reply(text, calls=[("fetch", {"number": 1}), (text[:60], {})]) if first else text

    site = serve(ScriptedModel(respond, plan=plan), tools=[fetch])
    page.set_viewport_size(PHONE)
    open_report(page, site, site.run(text).run_id, tmp_path)
    expect(page.locator(".node .worker-name")).to_have_text([name, "constructor"])
    assert_stayed_text(page)
    assert_fits(page)
