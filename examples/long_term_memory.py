"""A fact that a user tells in one thread is found in another, through `CassandraStore`.

It needs CASSANDRA_CONTACT_POINTS and CASSANDRA_KEYSPACE. By default a stand-in for an embedding
model matches words. To match by meaning, name a real one:

    pip install huggingface-hub onnxruntime "tokenizers>=1"
    NAPPAI_EMBEDDINGS=Xenova/all-MiniLM-L6-v2 \\
        python examples/long_term_memory.py "Which snacks could harm me?"
"""

import os
import re
import sys
import uuid
import zlib
from dataclasses import dataclass

import numpy as np
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime

from langgraph_nappai import CassandraCheckpointer, CassandraCredential, CassandraStore

FACTS = ["My sister lives in Lisbon.", "I am allergic to peanuts.", "I drive an old red van."]


def count_words(texts):
    slots = [[zlib.crc32(w.encode()) % 384 for w in re.findall(r"\w+", t.lower())] for t in texts]
    return [np.bincount(some, minlength=384).tolist() for some in slots]


def onnx_model(name):
    """A sentence-transformers model from Hugging Face. Any LangChain `Embeddings` would do."""
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.padding = None
    tokenizer = tokenizer.compile()
    model = InferenceSession(hf_hub_download(name, "onnx/model.onnx"))

    def embed(text):
        ids = np.array([tokenizer.encode(text).ids], dtype=np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        return model.run(None, given)[0][0].mean(axis=0).tolist()

    return lambda texts: [embed(text) for text in texts]


@dataclass
class User:
    id: str


def assistant(state: MessagesState, runtime: Runtime[User]):
    """Answers a question from the store, and remembers anything else."""
    namespace, text = ("memories", runtime.context.id), state["messages"][-1].text
    if not text.endswith("?"):
        runtime.store.put(namespace, uuid.uuid4().hex, {"text": text})
        return {"messages": [("ai", "Noted.")]}
    found = runtime.store.search(namespace, query=text, limit=1)
    reply = f"You told me: {found[0].value['text']}" if found else "I know nothing about you."
    return {"messages": [("ai", reply)]}


def main(question="Which food am I allergic to?"):
    name = os.environ.get("NAPPAI_EMBEDDINGS", "").strip()
    embed = onnx_model(name) if name else count_words
    index = {"dims": len(embed(["a text"])[0]), "embed": embed, "fields": ["text"]}
    credential, user = CassandraCredential.from_env(), User(uuid.uuid4().hex)
    with (
        CassandraCheckpointer(credential) as checkpointer,
        CassandraStore(credential, index=index) as store,
    ):
        builder = StateGraph(MessagesState, User).add_node(assistant).add_edge(START, "assistant")
        graph = builder.compile(checkpointer=checkpointer, store=store)

        def say(day, text):
            config = {"configurable": {"thread_id": f"{user.id}-{day}"}}
            return graph.invoke({"messages": [text]}, config, context=user)["messages"][-1].text

        print("thread monday: told", len([say("monday", fact) for fact in FACTS]), "facts")
        print("thread friday:", question, say("friday", question))
        store.delete_namespace(("memories", user.id))
        print("after erasure:", question, say("friday", question))
        for day in ("monday", "friday"):
            checkpointer.delete_thread(f"{user.id}-{day}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
