"""What `langgraph.json` names. The server enters each of these once in every OS thread it uses."""

from contextlib import asynccontextmanager

from langgraph_nappai import (
    CassandraChatMemory,
    CassandraCheckpointer,
    CassandraCredential,
    CassandraStore,
)


@asynccontextmanager
async def checkpointer():
    credential = CassandraCredential.from_env()
    async with (
        CassandraChatMemory(credential) as memory,
        CassandraCheckpointer(credential, history=memory) as saver,
    ):
        yield saver


@asynccontextmanager
async def store():
    async with CassandraStore(CassandraCredential.from_env()) as opened:
        yield opened
