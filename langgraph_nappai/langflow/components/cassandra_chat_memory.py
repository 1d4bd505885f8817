from __future__ import annotations

from lfx.base.memory.model import LCChatMemoryComponent
from lfx.field_typing.constants import Memory
from lfx.io import BoolInput, DictInput, MessageTextInput, SecretStrInput

from langgraph_nappai import CassandraCredential
from langgraph_nappai.langflow.shared import FlowHistory, chat_memory


class CassandraChatMemoryComponent(LCChatMemoryComponent):
    display_name = "Cassandra Chat Memory"
    description = "Keeps each session's messages in Apache Cassandra or Astra DB."
    name = "NappaiCassandraChatMemory"
    icon = "Cassandra"

    inputs = [
        MessageTextInput(
            name="database_ref",
            display_name="Contact Points / Astra Database ID",
            info="Hosts, separated by commas, or the UUID of an Astra database.",
            required=True,
        ),
        MessageTextInput(name="username", display_name="Username", info="Leave blank for Astra."),
        SecretStrInput(name="token", display_name="Password / Astra Token"),
        MessageTextInput(name="keyspace", display_name="Keyspace", info="It must exist."),
        MessageTextInput(
            name="table_name",
            display_name="Table Name",
            info="It is created if it is missing.",
            value="message_store",
        ),
        MessageTextInput(
            name="session_id",
            display_name="Session ID",
            info="Used unless the component that reads the memory names a session.",
            advanced=True,
        ),
        DictInput(
            name="cluster_kwargs",
            display_name="Cluster arguments",
            info="Further arguments for the Cassandra driver.",
            advanced=True,
            is_list=True,
        ),
        BoolInput(name="tls", display_name="TLS", advanced=True),
        MessageTextInput(
            name="ca_file",
            display_name="CA File",
            info="The authority that signed the servers' certificates, if not a public one.",
            advanced=True,
        ),
    ]

    def build_message_history(self) -> Memory:
        credential = CassandraCredential(
            self.database_ref,
            self.username,
            self.token,
            keyspace=self.keyspace,
            tls=self.tls,
            ca_file=self.ca_file,
        )
        table_name = (self.table_name or "").strip() or "message_store"
        return FlowHistory(
            chat_memory(credential, table_name, self.cluster_kwargs), self.session_id
        )
