"""The signed and encrypted XML of WeCom's callbacks."""

import hashlib
import secrets
from base64 import b64decode, b64encode
from collections.abc import Mapping

from defusedxml.ElementTree import ParseError, fromstring

from handrail.channels import cbc
from handrail.channels.callbacks import matches, raw
from handrail.util.json import JsonObject

_PAD_TO = 32


class CallbackCipher:
    def __init__(self, token: str, encoding_aes_key: str, receiver: str) -> None:
        self._token, self._receiver = token, receiver.encode()
        self._key = b64decode(encoding_aes_key + "=")

    def sign(self, timestamp: str, nonce: str, sealed: str) -> str:
        parts = sorted(map(raw, (self._token, timestamp, nonce, sealed)))
        return hashlib.sha1(b"".join(parts)).hexdigest()

    def encrypt(self, message: bytes, salt: bytes) -> str:
        frame = salt + len(message).to_bytes(4) + message + self._receiver
        return b64encode(cbc.encrypt(self._key, self._key[:16], frame, _PAD_TO)).decode()

    def open(self, query: Mapping[str, str], sealed: str) -> bytes:
        """Raises ValueError."""
        signature = self.sign(query.get("timestamp", ""), query.get("nonce", ""), sealed)
        if not matches(query.get("msg_signature"), signature):
            raise ValueError("the signature does not match token")
        try:
            frame = cbc.decrypt(self._key, self._key[:16], b64decode(sealed), _PAD_TO)
        except ValueError:
            raise ValueError("encoding_aes_key does not decrypt it") from None
        end = 20 + int.from_bytes(frame[16:20])
        if frame[end:] != self._receiver:
            raise ValueError("it is for another corp_id")
        return frame[20:end]

    def reply(self, fields: JsonObject, timestamp: int) -> str:
        sealed = self.encrypt(to_xml(fields).encode(), secrets.token_bytes(16))
        nonce = secrets.token_hex(8)
        signature = self.sign(str(timestamp), nonce, sealed)
        return to_xml(
            {"Encrypt": sealed, "MsgSignature": signature, "TimeStamp": timestamp, "Nonce": nonce}
        )


def from_xml(document: bytes) -> dict[str, str]:
    """Raises ValueError."""
    try:
        return {child.tag: child.text or "" for child in fromstring(document, forbid_dtd=True)}
    except (ParseError, ValueError, LookupError):
        raise ValueError("it is not plain XML") from None


def to_xml(value: JsonObject | str | int, tag: str = "xml") -> str:
    if isinstance(value, dict):
        value = "".join(to_xml(child, name) for name, child in value.items())
    elif isinstance(value, str):
        value = f"<![CDATA[{value.replace(']]>', ']]]]><![CDATA[>')}]]>"
    return f"<{tag}>{value}</{tag}>"
