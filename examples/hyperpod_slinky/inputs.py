"""The argparse types of the values that go into the manifests."""

import argparse
import base64
import ipaddress
import re
from collections.abc import Callable
from pathlib import Path

from everyrank import recipes
from everyrank.recipes.flags import matching

_KEY = re.compile(r"((?:ssh|ecdsa|sk)-[\w@.-]+)\s+((?:[\w+/]{4})+(?:[\w+/=]{4})?)(\s.*)?", re.ASCII)
_MOST_BYTES = 2**16


def aws_id(prefix: str) -> Callable[[str], str]:
    return matching(rf"{prefix}-([0-9a-f]{{8}}|[0-9a-f]{{17}})", f"{prefix}-0123456789abcdef0")


def image(text: str) -> dict[str, str]:
    """The chart takes an image's repository and its tag apart."""
    repository, _, tag = recipes.image_name(text).rpartition(":")
    if not repository or "/" in tag or "@" in repository:
        raise argparse.ArgumentTypeError(f"{text!r} is not like REGISTRY/NAME:TAG")
    return {"repository": repository, "tag": tag}


def mount_path(text: str) -> str:
    path = recipes.cluster_path(text)
    if path == "/" or ":" in path:
        raise argparse.ArgumentTypeError(f"{text!r} must not be / or have a colon")
    return path


def network(text: str) -> str:
    try:
        return str(ipaddress.IPv4Network(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}. Write it as 203.0.113.0/24") from None


def public_keys(name: str) -> str:
    """The keys in a file, without their comments. No message quotes it: it may be a secret."""
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise argparse.ArgumentTypeError(f"{name} is over 64 KiB, so it is no public key")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{name} is not UTF-8 text") from None
    if "PRIVATE KEY-----" in text or text.startswith("PuTTY-User-Key-File"):
        raise argparse.ArgumentTypeError(f"{name} is a private key. Give the .pub file")
    keys = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith("#"):
            key = _KEY.fullmatch(line)
            if not key or not _is_whole(*key.group(1, 2)):
                raise argparse.ArgumentTypeError(
                    f"line {number} of {name} is not a whole public key, like ssh-ed25519 AAAA…"
                )
            keys.append(f"{key[1]} {key[2]}")
    if not keys:
        raise argparse.ArgumentTypeError(f"{name} holds no key")
    return "\n".join(keys)


def _is_whole(kind: str, encoded: str) -> bool:
    """A key is a row of fields, each after its length. The first repeats its kind."""
    try:
        blob, at = base64.b64decode(encoded, validate=True), 0
    except ValueError:
        return False
    while at < len(blob):
        at += 4 + int.from_bytes(blob[at : at + 4])
    return at == len(blob) > 4 + len(kind) and blob[4:].startswith(kind.encode())
