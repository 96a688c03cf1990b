"""Methods, partials and callable objects as tools, and where such a tool can run."""

import functools
import sys
from functools import partial
from types import ModuleType

import pytest

from outlay import Supervisor, ToolContext, UsageError, tool
from outlay_workers.loading import load_source, source_of
from support.forking import Forked
from support.tool_calls import Caller


class Shop:
    """Take an order."""

    name = "the chain"

    def __init__(self, name):
        self.name = name

    def __call__(self, order: int):
        return f"{self.name} {order}"

    def refund(self, order: int) -> "Shop | str":
        """Take an order."""
        return f"{self.name} {order}"

    async def later(self, context: ToolContext[int], order: int):
        """Take an order."""
        assert isinstance(context, ToolContext)
        return f"{self.name} {order}"

    @classmethod
    def anywhere(cls, order: int):
        """Take an order."""
        return f"{cls.name} {order}"

    @tool(effect="irreversible", ask=True)
    async def marked(self, order: int):
        """Take an order."""
        return f"{self.name} {order}"

    @tool
    @classmethod
    def of_class(cls, order: int):
        """Take an order."""
        return f"{cls.name} {order}"

    @tool
    @staticmethod
    def static(order: int):
        """Take an order."""
        return f"nobody {order}"


async def place(db: "NeverImported", shop, context: ToolContext, order: "int"):  # noqa: F821
    """Take an order."""
    assert (db, type(context)) == ("db", ToolContext)
    return f"{shop} {order}"


def logged(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


SHOP = Shop("mine")
importable = tool(SHOP.refund)


@pytest.mark.parametrize(
    ("made", "name", "who"),
    [
        (tool(SHOP.refund), "refund", "mine"),
        (tool(Shop.anywhere), "anywhere", "the chain"),
        (tool(SHOP), "Shop", "mine"),
        (SHOP.marked, "marked", "mine"),
        (Shop("yours").marked, "marked", "yours"),
        (Shop.of_class, "of_class", "the chain"),
        (SHOP.static, "static", "nobody"),
        (tool(partial(Shop.refund, SHOP)), "refund", "mine"),
        (tool(partial(Shop.marked, SHOP)), "marked", "mine"),
        (tool(partial(place, "db", "a")), "place", "a"),
        (tool(partial(place, db="db", shop="a")), "place", "a"),
        (tool(partial(partial(place, "db", shop="a"), shop="b")), "place", "b"),
        (tool(partial(functools.update_wrapper(partial(place, "db"), place), "a")), "place", "a"),
        (tool(logged(partial(place, "db", shop="a")), name="logged"), "logged", "a"),
    ],
)
async def test_what_is_bound_is_hidden_and_cannot_be_overridden(made, name, who):
    assert (made.name, made.spec.description) == (name, "Take an order.")
    assert list(made.spec.input_schema["properties"]) == ["order"]
    call = Caller([made])
    assert (await call(name, order=7))["data"] == f"{who} 7"
    errors = (await call(name, order=7, shop="x", db="x", self="x"))["errors"]
    assert errors.keys() == {"shop", "db", "self"}


def test_a_method_may_take_a_typed_context():
    later = tool(SHOP.later)
    assert later.parameters.context_type is int
    assert list(later.spec.input_schema["properties"]) == ["order"]


def test_a_tool_made_from_a_tool_keeps_its_options():
    again = tool(SHOP.marked, host=True)
    assert (again.spec.effect, again.ask, again.spec.host) == ("irreversible", True, True)


def test_a_partial_that_could_never_be_called_is_refused_without_showing_its_values():
    with pytest.raises(UsageError, match="pasword") as refusal:
        tool(partial(place, "hunter2", pasword="hunter2"))
    assert "hunter2" not in str(refusal.value)


def test_a_method_must_be_bound_and_be_importable_or_run_in_the_host():
    assert load_source(source_of(importable)) is importable
    with pytest.raises(UsageError, match="take it from an instance"):
        Supervisor(tools=[Shop.marked])
    for local in (SHOP.marked, tool(SHOP.refund)):
        with pytest.raises(UsageError, match="host=True"):
            Supervisor(tools=[local])


def test_a_tool_from_a_notebook_is_told_its_choices(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", cell := ModuleType("__main__"))
    exec("from outlay import tool\n@tool\ndef mine() -> None: ...", vars(cell))
    with pytest.raises(UsageError, match=r'notebook.*host=True.*isolation="task".*\.py') as refusal:
        Supervisor(tools=[cell.mine])
    assert "__name__" not in str(refusal.value)
    Supervisor(tools=[cell.mine], isolation="task")


@pytest.mark.slow
def test_a_bound_method_with_a_model_runs_in_a_worker_process(tmp_path):
    (tmp_path / "app.py").write_text("""if True:
    import os, pydantic
    from outlay import Supervisor, tool
    class Order(pydantic.BaseModel):
        usd: float = pydantic.Field(le=100)
    class Shop:
        @tool
        def refund(self, order: Order):
            return [order.usd, os.getpid()]
    refund = Shop().refund
if __name__ == "__main__":
    from outlay.testing import ScriptedModel, call
    model = ScriptedModel([*(call("refund", order={"usd": usd}) for usd in (101, 9)), "Done."])
    options = dict(plan=False, verify=False, journal=":memory:", max_workers=1)
    Supervisor(client=model.client(), tools=[refund], **options).run_sync("Do it.")
    wrong, right = model.requests[-1].results
    print(wrong["status"], right["data"][0], right["data"][1] == os.getpid())
""")
    ran = Forked.run("app.py", cwd=tmp_path)
    assert ran.out == "validation_error 9.0 False\n", ran.err
