"""The page as a person uses it, in Chromium."""

import base64
from typing import Literal

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.types import interrupt
from playwright.sync_api import expect
from pydantic import BaseModel

from langgraph_nappai.ui import demo
from tests.runs.support import PATIENCE, Gate, asks, in_a_row, message, side_by_side
from tests.support.graphs import echo_graph, needs_any_class, said, say, thread
from tests.support.model import HAS_MODES, Shop, calling, needs_schemas

expect.set_options(timeout=15_000)
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501
MODES = [{}, {"interrupt_mode": "per_call"}] if HAS_MODES else [{}]


def link(tab, name):
    tab.get_by_role("link", name=name).first.click()


def send(tab):
    tab.get_by_role("button", name="Send answer").first.click()


def inbox(visit, url):
    tab = visit(url)
    link(tab, "Inbox")
    return tab


def paying_agent(saver, paid, during=lambda: None, **mode):
    def pay(amount: int, note: str, api_key: str):
        """Pay."""
        during()
        paid.append((amount, note, api_key))
        return "paid"

    model = calling(("pay", {"amount": 40, "note": "a\r\nb\x07", "api_key": "hunter2"}))
    approval = HumanInTheLoopMiddleware({"pay": True}, **mode)
    agent = create_agent(model, [pay], middleware=[approval], checkpointer=saver)
    say(agent, "go")
    return agent


def test_a_failed_thread_is_found_with_its_cause_and_retried(saver, serve, visit):
    shop = Shop()
    agent, shop.broken = shop.agent(saver), {"lookup"}
    say(agent, "hi", thread("fine", user_id="ana"))
    with pytest.raises(ConnectionError):
        say(agent, "lookup", thread("broken", user_id="ana"))
    tab = visit(serve(saver, agent))
    link(tab, "Failed")
    tab.get_by_label("User").fill(" ana ")
    tab.get_by_role("button", name="Filter").click()
    assert "status=error" in tab.url
    expect(tab.get_by_role("rowheader")).to_have_text(["broken"])
    link(tab, "broken")
    failed = tab.locator(".step", has_text="Failed")
    expect(failed).to_contain_text("tools · lookup")
    expect(failed).to_contain_text("lookup is down")
    tab.get_by_role("button", name="Retry").click()
    expect(tab.locator(".message").last).to_contain_text("re: shipped")
    tab.locator(".step", has_text="tools · lookup").get_by_role("link").click()
    expect(tab.locator("ins")).to_contain_text('"content": "shipped"')
    assert "shipped" not in tab.locator("section", has_text="State before").inner_text()


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("decision", ["Approve", "Edit", "Reject", "Respond"])
def test_each_decision_reaches_the_tool(ram, serve, visit, mode, decision):
    paid = []
    agent = paying_agent(ram, paid, **mode)
    tab = inbox(visit, serve(ram, agent))
    expect(tab.locator("legend")).to_have_text("May the agent run pay?")
    assert "hunter2" not in tab.content()
    tab.get_by_role("radio", name=decision).check()
    tab.get_by_label("Your name").fill("Ana")
    if decision == "Edit":
        tab.get_by_label("Amount").fill("forty")
        send(tab)
        expect(tab.get_by_role("alert")).to_contain_text("Amount must be a number")
        tab.get_by_label("Amount").fill(" 25 ")
    elif decision != "Approve":
        tab.locator("textarea:visible").fill("not today")
    send(tab)
    expect(tab.get_by_text("Your answer was sent")).to_be_visible()
    expect(tab.locator(".empty")).to_contain_text("Nothing waits")
    amount = {"Approve": 40, "Edit": 25}.get(decision)
    assert paid == ([(amount, "a\r\nb\x07", "hunter2")] if amount else [])
    assert ("paid" if amount else "not today") in said(agent)[-2]
    link(tab, "Open t")
    expect(tab.get_by_text("answered by Ana")).to_be_visible()


def test_several_calls_are_answered_by_keyboard_at_a_phones_width(serve, visit):
    saver, graph = demo.filled()
    tab = visit(serve(saver, graph))
    tab.set_viewport_size({"width": 360, "height": 700})
    for name in ("Threads", "ticket-102", "Step 2", "Inbox", "ticket-103"):
        link(tab, name)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    tab.get_by_role("radio").first.focus()
    for key in ("Space", "Tab", "ArrowRight", "ArrowRight", "Tab", "n", "o", "Tab", "Enter"):
        tab.keyboard.press(key)
    expect(tab.get_by_text("Your answer was sent")).to_be_visible()
    assert said(graph, thread("ticket-103"))[2:4] == ["Refunded 24.5 for order 977.", "no"]


def test_of_two_who_click_one_pays_and_the_other_is_told(ram, serve, visit):
    paid, gate = [], Gate()
    url = serve(ram, paying_agent(ram, paid, gate))
    first, during, after = tabs = [inbox(visit, url) for _ in range(3)]
    for tab in tabs:
        tab.get_by_role("radio", name="Approve").check()
    first.get_by_label("Your name").fill("Ana")
    send(first)
    try:
        expect(first.get_by_role("heading")).to_have_text("Working on t")
        assert gate.reached.wait(PATIENCE)
        send(during)
        expect(during.get_by_role("alert")).to_contain_text("answered already")
    finally:
        gate.opened.set()
    expect(first.get_by_text("Your answer was sent")).to_be_visible()
    send(after)
    expect(after.get_by_role("alert")).to_contain_text("The last to answer here was Ana")
    assert len(paid) == 1


class Delivery(BaseModel):
    days: int
    by: Literal["post", "courier"]
    insured: bool
    remark: str | None = None


@needs_schemas
@needs_any_class
def test_a_schema_makes_a_form(ram, serve, visit):
    graph = in_a_row(ask=lambda _: {"note": interrupt("How?", response_schema=Delivery)})
    graph = graph.compile(checkpointer=ram)
    graph.invoke(message("hi"), thread())
    tab = inbox(visit, serve(ram, graph))
    tab.get_by_role("textbox", name="Days").fill("2.5")
    tab.get_by_role("combobox", name="By").select_option("courier")
    tab.get_by_label("Insured").select_option("no")
    send(tab)
    expect(tab.get_by_role("alert")).to_contain_text("is not of type 'integer'")
    tab.get_by_role("textbox", name="Days").fill("3")
    send(tab)
    expect(tab.get_by_text("Your answer was sent")).to_be_visible()
    assert graph.get_state(thread()).values["note"] == Delivery(days=3, by="courier", insured=False)


def test_an_abandoned_turn_lets_the_chat_go_on(ram, serve, visit):
    graph = echo_graph(ram)
    with pytest.raises(RuntimeError):
        say(graph, "fail")
    tab = visit(serve(ram, graph))
    tab.get_by_label("Thread id").fill(" t ")
    tab.keyboard.press("Enter")
    tab.get_by_role("button", name="Retry").click()
    expect(tab.get_by_role("alert")).to_contain_text("The run failed: RuntimeError")
    tab.get_by_text("Abandon this turn").click()
    tab.get_by_label("Who abandons it").fill("Mei")
    tab.get_by_role("button", name="Abandon").click()
    expect(tab.locator(".task", has_text="Turn abandoned")).to_contain_text("by Mei")
    expect(tab.get_by_role("heading", level=1)).to_have_text("t Finished")


def test_markup_stays_text_in_every_field(ram, serve, visit):
    markup = """"'></textarea></title><i id=bad>&amp;{{7*7}}<img src=//localhost:9/x>"""
    svg = base64.b64encode(b"<svg xmlns='http://www.w3.org/2000/svg'/>").decode()
    images = [f"data:image/png;base64,{PIXEL}", f"data:image/svg+xml;base64,{svg}", "//localhost:9"]
    content = [{"type": "text", "text": markup}, {"type": markup}]
    content += [{"type": "image_url", "image_url": {"url": url}} for url in images]
    call = {"name": markup, "args": {markup: markup}, "id": markup}
    result = ToolMessage(markup, name=markup, tool_call_id=markup)

    def ask(state):
        interrupt({"action_requests": [call | {"description": markup}], "review_configs": []})
        raise RuntimeError(markup)

    graph = in_a_row(**{"<i id=bad>": ask}).compile(checkpointer=ram)
    spoken = [HumanMessage(content, id=markup), AIMessage("", tool_calls=[call]), result]
    config = thread(markup, user_id=markup) | {"metadata": {"title": markup, markup: markup}}
    graph.invoke({"messages": spoken, "note": {markup: markup}}, config)
    ram.save({markup: markup}, markup, {markup: markup}, thread_id=markup)
    tab = visit(serve(ram, graph))

    def check():
        assert "<i id=bad>" in tab.locator("main").inner_text()
        assert tab.locator("#bad").count() == 0

    for selector in ("td a", "th a", ".number", "h1 a", "[aria-label='Named states'] a", "h1 a"):
        check()
        tab.locator(selector).first.click()
    assert tab.get_by_role("heading", level=1).inner_text().startswith(markup)
    tab.locator("img").scroll_into_view_if_needed()  # the only one
    expect(tab.locator("img")).to_have_js_property("naturalWidth", 1)
    link(tab, "Inbox")
    check()
    tab.get_by_role("radio", name="Edit").check()
    tab.get_by_label("Your name").fill(markup)
    send(tab)
    expect(tab.get_by_role("alert")).to_contain_text(markup)
    link(tab, "Open")
    expect(tab.locator(".by")).to_contain_text(markup)
    check()


def test_a_threads_questions_are_sent_together_and_the_open_ones_wait(ram, serve, visit):
    graph = side_by_side(a=asks("A?"), b=asks("B?"), c=asks("C?")).compile(checkpointer=ram)
    graph.invoke(message("hi"), thread())
    tab = inbox(visit, serve(ram, graph))
    for name in "AC":
        tab.locator(".question", has_text=f"{name}?").get_by_role("textbox").fill(name.lower())
    send(tab)
    expect(tab.locator(".asked")).to_have_text(["B?"])
    assert said(graph) == ["hi", "a", "c"]
