"""One message of each class, with its fields filled."""

from langchain_core import messages as lc

_IMAGE = {"type": "image", "base64": "aGk=", "mime_type": "image/png"}


def photo(size):
    return {"type": "image", "base64": "A" * size, "mime_type": "image/png"}


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


EVERY_KIND = [
    lc.SystemMessage("be kind \0 \ud800 ñ 🙂", name="rules"),
    lc.HumanMessage([{"type": "text", "text": "this?"}, _IMAGE], id="mine", unknown_field=1),
    lc.AIMessage(
        "",
        tool_calls=[{"name": "look", "args": {"deep": [{"n": 2**70}]}, "id": "1"}],
        invalid_tool_calls=[{"name": "bad", "args": "{", "id": "2", "error": "cut short"}],
        usage_metadata={"input_tokens": 1, "output_tokens": 2, "total_tokens": 3},
        response_metadata={"model_name": "m"},
        additional_kwargs={"refusal": None},
    ),
    lc.ToolMessage("no", tool_call_id="1", artifact={"rows": [1.5]}, status="error"),
    lc.FunctionMessage("old", name="f"),
    lc.ChatMessage("aside", role="narrator"),
    lc.RemoveMessage("mine"),
    lc.AIMessageChunk("a", tool_call_chunks=[{"name": "f", "args": "{}", "id": "3", "index": 0}]),
    lc.HumanMessageChunk("h"),
    lc.SystemMessageChunk("s"),
    lc.ToolMessageChunk("t", tool_call_id="3"),
    lc.FunctionMessageChunk("f", name="f"),
    lc.ChatMessageChunk("c", role="narrator"),
]
