"""What a paying tenant does with the page: limits, long lists, collecting work, and the bill."""

import csv
import re
import time

import anyio
from playwright.sync_api import expect

from outlay import Budget, tool
from outlay.testing import Reply, ScriptedModel, call
from outlay_workers.builtins import write_file
from support.page_rig import (
    Gate,
    assert_accessible,
    assert_fits,
    expect_status,
    fetch,
    look_again,
    open_report,
    press,
    region,
    serving,
)

ANSWER = """\
## Totals\r
| Region | Sales |
|---|--:|
| **North** | 1,200 |

```py
if a < b:\tgo()
```
<b>raw</b> ![chart](URL/chart.png) [docs](URL/docs) [run](javascript:alert(1))
[here](#token=x) \u202e
"""


def retype(field, text):
    field.fill("")
    field.press_sequentially(text)


def saved(page, button):
    with page.expect_download() as download:
        press(page, button)
    return download.value.suggested_filename, download.value.path().read_text()


def test_budgets_are_read_key_by_key_and_a_limit_says_what_to_do(page, serve):
    model = ScriptedModel(
        lambda r: Reply(calls=[("fetch", {"number": r.turn})], thinking=600) if r.may_call else None
    )
    site = serve(model, tools=[fetch], max_budget=Budget(usd=0.15))
    site.open(page)
    page.get_by_label("Task").fill("Read on.")
    page.get_by_label("Plan it first").uncheck()
    for typed, message in {
        "1,000": "write 1000 or 1",
        "1.000,5": "such as",
        "5e2": "such as",
        "01,000": "two ways",
    }.items():
        retype(page.get_by_label("Budget"), typed)
        expect(page.locator(".start output")).to_be_empty()
        page.keyboard.press("Enter")
        expect(page.locator(".start output")).to_contain_text(message)
    page.get_by_label("Budget").fill("9" * 400)
    page.keyboard.press("Enter")
    expect(page.locator(".start output")).to_contain_text("such as")
    retype(page.get_by_label("Budget"), "0,05")
    page.keyboard.press("Enter")

    stop = region(page, "Stopped because the money ran out")
    expect(stop).to_be_in_viewport(ratio=1)
    expect(page.locator(".totals dd").first).to_contain_text("of $0.0500")
    total = page.get_by_label("New total")
    suggested = f"${float(total.input_value()):.4f}"
    expect(stop).to_contain_text(f"{suggested} would probably finish it")
    retype(total, "0,05")
    press(page, "Resume")
    expect(page.locator(".resume output")).to_have_text("Give a total above $0.0500.")
    assert_accessible(page)
    text = page.locator("body").inner_text().replace(page.locator(".markdown").inner_text(), "")
    assert {len(places) for places in re.findall(r"\$\d+\.?(\d*)", text)} == {4}

    page.reload()
    site.do(site.supervisor.tenants.set, "default", usd=round(model.usd, 4), per="day")
    press(page, "Resume")
    stop = region(page, "Stopped because the tenant's cap was reached")
    expect(page.locator(".totals dd").first).to_contain_text(f"of {suggested}")
    expect(stop).to_contain_text(re.compile("too little.*whoever runs the server.*resets on .*20"))
    press(page, "Resume")
    expect(page.locator(".resume output")).to_contain_text("must be raised")
    site.do(site.supervisor.tenants.set, "default", usd=5, per="day")
    look_again(page)
    expect(stop).to_contain_text("so you can resume the run")
    expect(page.locator(".resume output")).to_be_empty()
    press(page, "Resume")
    expect(page.locator(".stop")).to_contain_text("$0.1500 is the most that this server allows")
    press(page, "Resume")
    expect(page.locator(".stop")).to_contain_text("ask whoever runs the server to allow more")


def test_a_waiting_run_is_found_among_many_and_queues_once_approved(page, serve):
    gate = Gate(["Done."])

    async def respond(request):
        if "Hog" in request.opening:
            return await gate(request)
        asks = "Write" in request.opening and not request.turn
        return call("write_file", path="a", content="a") if asks else "Done."

    site = serve(ScriptedModel(respond), tools=[write_file], autonomy="ask", max_runs=1)
    site.finish("Write the oldest.")
    for number in range(51):
        last = site.begin(f"Chore {number}.")
    site.do(last.result)
    site.begin("Hog the place.")
    site.open(page)
    expect(region(page, "Waiting for you").get_by_role("link")).to_have_text(["Write the oldest."])
    expect(page).to_have_title(re.compile(r"^\(1\) "))
    listed = region(page, "Runs").locator("li a")
    page.get_by_label("Search").fill("17. chore")
    expect(listed).to_have_text(["Chore 17."])
    assert_accessible(page)
    page.get_by_label("Search").fill("")
    page.get_by_label("Status").select_option("Running")
    expect(listed).to_have_text(["Hog the place."])
    page.get_by_label("Status").select_option("Completed")

    page.get_by_label("Task").fill("Half a")
    page.get_by_label("Attach").set_input_files({"name": "a.txt", "mimeType": "", "buffer": b"a"})
    link = page.get_by_role("link", name="Chore 9.")
    link.scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    link.click()
    expect_status(page, "completed")
    page.go_back()
    expect(page.get_by_label("Task")).to_have_value("Half a")
    expect(page.get_by_label("Status")).to_have_value("completed")
    assert page.get_by_label("Attach").input_value().endswith("a.txt")
    assert page.evaluate("scrollY") == place > 0

    page.get_by_role("link", name="Write the oldest.").click()
    press(page, "Approve")
    expect_status(page, "queued")
    expect(region(page, "Needs approval")).to_have_count(0)
    page.get_by_label("Instruction").fill("Half a thought")
    gate.passes.release()
    expect_status(page, "completed")
    expect(page.get_by_text("before you sent this: Half a thought")).to_be_visible()


def test_the_answer_the_files_and_the_bill_are_collected(page, serve):
    name, html = "out/a #1%.html", "<script>localStorage.clear()</script>\n"
    script = [Reply(fault="cut"), call("write_file", path=name, content=html)]
    model = ScriptedModel(lambda request: script.pop(0) if script else answer)
    site = serve(model, tools=[write_file])
    answer = ANSWER.replace("URL/", site.url)
    result = site.finish("Report.")
    site.open(page, result.run_id)

    drawn = page.locator(".markdown")
    expect(drawn.get_by_role("heading")).to_have_text("Totals")
    expect(drawn.get_by_role("cell")).to_have_text(["North", "1,200"])
    expect(drawn).to_contain_text("<b>raw</b> [Image: chart] docs [run](javascript:alert(1)) here")
    links = drawn.locator("a").evaluate_all("all => all.map((a) => a.href)")
    assert links == [f"{site.url}chart.png", f"{site.url}docs"]
    assert not {*links} & {*page.requested}
    for button, text in (("Copy", result.answer), ("Copy the code", "if a < b:\tgo()\n")):
        press(page, button)
        assert page.evaluate("navigator.clipboard.readText()") == text
        page.evaluate("void (navigator.clipboard.writeText = null)")  # As over plain HTTP.
    assert saved(page, f"Download {name}") == ("a #1%.html", html)
    assert f"+{html}" in saved(page, "Download the diff")[1]
    page.get_by_text("The diff", exact=True).click()
    expect(page.locator(".changes [data-sign='+']").last).to_have_text(f"+{html}")
    page.emulate_media(color_scheme="dark")
    assert_accessible(page)

    page.get_by_role("link", name="Usage").click()
    lost, usd = result.spent.unconfirmed_usd, result.spent.usd
    row = region(page, "By day and model").locator("tbody tr")
    expect(row.locator("th")).to_contain_text(site.supervisor.settings.model)
    expect(row.locator("td")).to_have_text([f"${each:.4f}" for each in (usd - lost, lost, usd)])
    sure, unsure = (bar.bounding_box()["height"] for bar in page.locator(".days i").all())
    assert abs(unsure / (sure + unsure) - lost / usd) < 0.01
    (line,) = csv.DictReader(saved(page, "Download CSV")[1].lstrip("\ufeff").splitlines())
    assert float(line["unconfirmed_usd"]) == lost
    assert_accessible(page)
    page.get_by_role("link", name="Outlay").click()
    expect(region(page, "Runs").locator(".doubt")).to_have_text(f"${lost:.4f} unconfirmed")
    assert not [url for url in page.requested if site.token in url.partition("#")[0]]


def test_a_crowded_timeline_can_be_read_walked_and_printed(page, serve, tmp_path):
    @tool(effect="read", timeout=0.15)
    async def hang() -> str:
        """Hang."""
        await anyio.sleep_forever()

    @tool(effect="read")
    async def slow(number: int) -> str:
        """Hang until the kill."""
        await anyio.sleep(60 if next(hangs, False) else 0)
        return "Read."

    names = [f"region-1-quarterly-sales-reconciliation-{number}" for number in range(15)]
    plan = [{"id": name, "goal": "Sum" if n else "Hang"} for n, name in enumerate(names)]
    reads = Reply(calls=[("hang", {}), *(("slow", {"number": n}) for n in range(6))])
    hangs = iter([True] * 6)
    script = {"Hang": [reads, call("fetch", number=1), Reply("Done.", delay=0.1)], "Sum": ["Done."]}
    site = serve(ScriptedModel(script, plan=plan), tools=[hang, slow, fetch])
    open_report(page, site, site.finish("Add up.", Budget(usd=9), plan=True).run_id, tmp_path)

    lane = page.locator(".lane", has_text=names[0])
    times = (
        "all => all.map(({ style }) => ['--from', '--length'].map(p => +style.getPropertyValue(p)))"
    )
    ((killed, _),) = lane.get_by_role("link", name="Killed").evaluate_all(times)
    bars = lane.get_by_role("link", name="slow").evaluate_all(times)
    assert [round(at + length - killed, 6) for at, length in bars if at < killed] == [0] * 6

    opened = page.locator("summary:focus .number")
    lane.get_by_role("link", name="fetch").click()
    expect(opened).to_have_text("Turn 2")
    lane.get_by_role("link", name="Killed").click()
    expect(opened).to_have_text("Turn 1")
    lane.get_by_role("button").focus()
    for key in ("Tab", "End", "ArrowLeft", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(opened).to_have_text("Turn 3")
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".lane:focus-within")).to_contain_text(names[1])
    page.reload()
    expect(opened).to_have_text("Turn 3")
    assert page.url.endswith(f"#worker={names[0]}&turn=3")

    cut = "all => all.filter((e) => !e.offsetWidth || e.scrollWidth > e.offsetWidth + 1).length"
    for width in (320, 390, 1280):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.locator(".worker-name, .pill, .figure:not(.count), td").evaluate_all(cut) == 0
        assert_fits(page)
    assert_accessible(page)


def test_a_shutdown_an_expiry_and_a_cancel_are_named(page, serve, tmp_path):
    gate = Gate([call("write_file", path="a", content="a"), "Done."])
    options = {"tools": [write_file], "autonomy": "ask", "approval_timeout": 0.05}
    with serving(ScriptedModel(gate), tmp_path, **options) as site:
        run = site.begin("Write.")
        while not site.model.requests:
            time.sleep(0.01)
    site = serve(ScriptedModel(gate), **options)
    gate.passes.release()
    site.open(page, run.id)
    expect(page.get_by_role("link", name="Expired: nobody answered")).to_be_attached()
    expect(page.locator(".bar[data-key=model]")).to_have_count(3)
    press(page, "Cancel run")
    press(page, "Cancel anyway")
    expect(page.locator(".turns > details .pill").last).to_have_text("cancelled")
    notes = page.locator(".turns > .note")
    expect(notes.first).to_contain_text("Parked: the server shut down")
    expect(notes.nth(1)).to_contain_text("Resumed after the server's shutdown")
    expect(page.locator(".mark:has([data-key=person])").first).to_have_attribute(
        "title", "Cancelled"
    )
    assert "person denied" not in str(site.model.requests[-1].messages)

    with site.portal.wrap_async_context_manager(site.supervisor.account()) as account:
        site.open(page, account.run_id)
        expect(page.locator("h1")).to_have_text("An account")
        expect(page.locator("main form button")).to_have_text(["Cancel run"])
        site.do(site.supervisor.cancel, account.run_id)
        expect(page.locator(".stop")).to_contain_text("can't be resumed")
        expect(page.locator("main form")).to_have_count(0)
