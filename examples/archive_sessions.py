"""Move sessions that have gone quiet to a JSON Lines file, and bring them back.

It runs in RAM, or on Cassandra when CASSANDRA_CONTACT_POINTS and CASSANDRA_KEYSPACE are set.
"""

import json
import os
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from langchain_core.messages import messages_from_dict, messages_to_dict

from langgraph_nappai import CassandraChatMemory, CassandraCredential, InMemoryChatMemory


def archive(memory, path: Path, quiet_since: datetime) -> None:
    with path.open("a", encoding="utf-8") as file:
        for session_id in memory.sessions():
            history = memory(session_id)
            last = history.last_added()
            if last is None or last >= quiet_since:
                continue
            line = {"session_id": session_id, "messages": messages_to_dict(history.messages)}
            print(json.dumps(line), file=file, flush=True)
            os.fsync(file.fileno())  # on disk before it leaves the database
            if history.last_added() == last:
                history.clear()


def restore(memory, path: Path) -> None:
    """Refill the sessions that are empty, each from its latest line."""
    with path.open(encoding="utf-8-sig") as file:
        lines = [json.loads(line) for line in file if line.strip()]
    for line in reversed(lines):
        history = memory(line["session_id"])
        if history.last_added() is None:
            history.add_messages(messages_from_dict(line["messages"]))


if __name__ == "__main__":
    if os.environ.get("CASSANDRA_CONTACT_POINTS"):
        memory = CassandraChatMemory(CassandraCredential.from_env(), table_name="archive_example")
    else:
        memory = InMemoryChatMemory()
    with memory, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sessions.jsonl")
        memory("old").add_messages([("user", "Where is my order?"), ("ai", "It ships today.")])
        time.sleep(0.1)
        cutoff = datetime.now(UTC)
        memory("new").add_user_message("Hello")

        archive(memory, path, quiet_since=cutoff)
        print("after archiving:", sorted(memory.sessions()))
        restore(memory, path)
        print("after restoring:", sorted(memory.sessions()))
        print("old:", [message.content for message in memory("old").messages])
        for session_id in ("old", "new"):
            memory(session_id).clear()
