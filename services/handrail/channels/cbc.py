"""Encrypts and decrypts with AES-256-CBC and PKCS#7 padding, as WeCom and Feishu do."""

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.padding import PKCS7


def encrypt(key: bytes, iv: bytes, plaintext: bytes, pad_to: int) -> bytes:
    padder = PKCS7(pad_to * 8).padder()
    cipher = Cipher(algorithms.AES256(key), modes.CBC(iv)).encryptor()
    return cipher.update(padder.update(plaintext) + padder.finalize()) + cipher.finalize()


def decrypt(key: bytes, iv: bytes, ciphertext: bytes, pad_to: int) -> bytes:
    """Returns the plaintext. Raises ValueError if the length or the padding is wrong."""
    unpadder = PKCS7(pad_to * 8).unpadder()
    cipher = Cipher(algorithms.AES256(key), modes.CBC(iv)).decryptor()
    return unpadder.update(cipher.update(ciphertext) + cipher.finalize()) + unpadder.finalize()
