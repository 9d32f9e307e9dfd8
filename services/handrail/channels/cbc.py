"""AES-256-CBC with PKCS#7, as WeCom and Feishu use it."""

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.padding import PKCS7


def encrypt(key: bytes, iv: bytes, plain: bytes, pad_to: int) -> bytes:
    padder = PKCS7(pad_to * 8).padder()
    cipher = Cipher(algorithms.AES256(key), modes.CBC(iv)).encryptor()
    return cipher.update(padder.update(plain) + padder.finalize()) + cipher.finalize()


def decrypt(key: bytes, iv: bytes, sealed: bytes, pad_to: int) -> bytes:
    """Raises ValueError."""
    unpadder = PKCS7(pad_to * 8).unpadder()
    cipher = Cipher(algorithms.AES256(key), modes.CBC(iv)).decryptor()
    return unpadder.update(cipher.update(sealed) + cipher.finalize()) + unpadder.finalize()
