"""Signs, encrypts and parses the XML of WeCom's callbacks."""

import hashlib
import secrets
from base64 import b64decode, b64encode
from collections.abc import Mapping

from defusedxml.ElementTree import ParseError, fromstring

from handrail.channels import cbc
from handrail.channels.callbacks import secret_matches, to_bytes
from handrail.util.json import JsonObject

_PAD_TO = 32


class CallbackCipher:
    """Verifies and decrypts an app's callbacks, and encrypts and signs the replies to them."""

    def __init__(self, token: str, encoding_aes_key: str, receiver: str) -> None:
        self._token = token
        self._receiver = receiver.encode()
        self._key = b64decode(encoding_aes_key + "=")

    def sign(self, timestamp: str, nonce: str, ciphertext: str) -> str:
        parts = sorted(map(to_bytes, (self._token, timestamp, nonce, ciphertext)))
        return hashlib.sha1(b"".join(parts)).hexdigest()

    def encrypt(self, message: bytes, salt: bytes) -> str:
        frame = salt + len(message).to_bytes(4) + message + self._receiver
        return b64encode(cbc.encrypt(self._key, self._key[:16], frame, _PAD_TO)).decode()

    def decrypt(self, query: Mapping[str, str], ciphertext: str) -> bytes:
        """Checks the signature and the receiver, and returns the plaintext. Raises ValueError."""
        signature = self.sign(query.get("timestamp", ""), query.get("nonce", ""), ciphertext)
        if not secret_matches(query.get("msg_signature"), signature):
            raise ValueError("the signature does not match token")
        try:
            frame = cbc.decrypt(self._key, self._key[:16], b64decode(ciphertext), _PAD_TO)
        except ValueError:
            raise ValueError("encoding_aes_key does not decrypt it") from None
        # A frame is 16 random bytes, a 4-byte length, the message and the receiver's id.
        end = 20 + int.from_bytes(frame[16:20])
        if frame[end:] != self._receiver:
            raise ValueError("it is for another corp_id")
        return frame[20:end]

    def reply(self, fields: JsonObject, timestamp: int) -> str:
        """Returns the encrypted and signed XML that answers a callback with these fields."""
        ciphertext = self.encrypt(to_xml(fields).encode(), secrets.token_bytes(16))
        nonce = secrets.token_hex(8)
        signature = self.sign(str(timestamp), nonce, ciphertext)
        return to_xml(
            {
                "Encrypt": ciphertext,
                "MsgSignature": signature,
                "TimeStamp": timestamp,
                "Nonce": nonce,
            }
        )


def from_xml(document: bytes) -> dict[str, str]:
    """Returns the text of each child of the root. Raises ValueError for bad XML or a DTD."""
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
