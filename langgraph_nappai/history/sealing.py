"""A body as it is stored: with its checksum and, under a key, encrypted."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.core.errors import WrongKeyError
from langgraph_nappai.format import serializer
from langgraph_nappai.format.chunks import text_checksum
from langgraph_nappai.history import rows

# One more key of the JSON.
_CHECKSUM = ', "crc32": "{}"}}'
_CHECKSUM_SIZE = len(_CHECKSUM.format(text_checksum("")))
_SEALED = '{"sealed": '


class Keys:
    """The first serializer is for writing. The others are tried as well when reading."""

    def __init__(self, serdes: Sequence[SerializerProtocol] = ()) -> None:
        self.objects = serializer.DEFAULT  # keeps the values inside messages
        self.use(serdes)

    def use(self, serdes: Sequence[SerializerProtocol]) -> None:
        self.serdes = serdes
        self.encrypts = bool(serdes) and serializer.hides(serdes[0])
        if serdes:
            self.objects = serializer.with_classes_of(self.objects, _objects_of(serdes[0]))
        self.largest_row = rows.LARGEST_SEALED if self.encrypts else rows.LARGEST_ROW

    def allow_classes_of(self, serde: SerializerProtocol) -> None:
        self.objects = serializer.with_classes_of(_objects_of(serde), self.objects)

    def seal(self, body: str, checksum: bool = True) -> str:
        if self.encrypts and body:
            type_, data = serializer.dump_whole(self.serdes[0], body.encode())
            body, checksum = json.dumps({"sealed": [type_, base64.b64encode(data).decode()]}), True
        if not (checksum and body.endswith("}")):
            return body
        return body[:-1] + _CHECKSUM.format(text_checksum(body))

    def open(self, stored: str) -> tuple[str, bool]:
        """The body or `rows.DAMAGED`, and whether it is stored as `seal` would store it."""
        body, ending = stored or "", (stored or "")[-_CHECKSUM_SIZE:]
        if ending.startswith(', "crc32": "'):
            body = body[:-_CHECKSUM_SIZE] + "}"
            if ending != _CHECKSUM.format(text_checksum(body)):
                return rows.DAMAGED, True
        if not body.startswith(_SEALED):
            return body, not self.encrypts
        try:
            type_, text = json.loads(body)["sealed"]
            data = base64.b64decode(text)
        except ValueError:
            return rows.DAMAGED, True
        for serde in self.serdes:
            try:
                return serializer.load_whole(serde, (type_, data)).decode(), serde is self.serdes[0]
            except WrongKeyError:
                continue
        if any(map(serializer.hides, self.serdes)):
            raise WrongKeyError("cannot decrypt: this transcript was stored with another key")
        raise WrongKeyError("this transcript is encrypted: pass its EncryptedSerializer as serde")


def _objects_of(serde: SerializerProtocol) -> serializer.ExactSerializer:
    return serializer.reader_for(serializer.split_serde(serde)[0])
