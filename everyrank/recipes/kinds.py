"""Telling a project's small files from its data sets, weights and credentials."""

import json
import re
from pathlib import Path, PurePath

#: The most that a file can have, unless it is code or a tokenizer's.
SMALL = 2**20
HIDDEN, DATA, LARGE = "a hidden file", "a data set", f"over {SMALL >> 20} MiB"
UNSURE, CREDENTIAL = "perhaps data or weights", "perhaps a credential"
LINK, UNNAMED = "a link to another folder", "named by no flag and no --include"
#: A file that stays for one of these reasons is shipped if ``--include`` names it.
DOUBTS = (UNSURE, CREDENTIAL, LINK, UNNAMED)

SETTINGS = {".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".conf", ".gin", ".jinja", ".j2"}
_CODE = {".py", ".so", ".sh", ".c", ".cpp", ".cu", ".cuh", ".h"}
_ROWS = {".jsonl", ".ndjson", ".parquet", ".arrow", ".tfrecord", ".tfrecords", ".mds"}
_DATA_OR_WEIGHTS = re.compile(
    r"\.(csv|tsv|xlsx?|bin|idx|np[yz]|pth?|ckpt|safetensors|distcp|gguf|onnx|pkl|pickle|h5|hdf5"
    r"|db|sqlite3?|mdb|tar|t?gz|zip|zst|xz|bz2|png|jpe?g|webp|bmp|gif|tiff?|wav|flac|mp[34]|pdf)$"
)
_TOKENIZER = re.compile(r"tokenizer|vocab|merges|\.(model|tiktoken)$")
_CREDENTIAL = re.compile(
    r"(?<![a-z])(secrets?|credentials?|passwords?|token|api.?keys?|service.account)(?![a-z])"
    r"|\.(pem|key|p12|env)$|^id_(rsa|ecdsa|ed25519)$"
)
_DATA_FOLDERS = {"data", "dataset", "datasets", "corpus"}
_DATA_WORDS = {*_DATA_FOLDERS, "train", "val", "valid", "validation", "dev", "test", "input"}


def words_of(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def is_named_like_data(name: str) -> bool:
    """For a file's name, or a flag."""
    return bool(words_of(name) & _DATA_WORDS)


def is_hidden(path: PurePath) -> bool:
    return any(part.startswith(".") for part in path.parts)


def is_a_data_folder(folder: PurePath) -> bool:
    return bool(words_of(folder.name) & _DATA_FOLDERS)


def is_code_or_settings(file: PurePath) -> bool:
    return file.suffix.lower() in _CODE | SETTINGS


def is_a_config(name: str) -> bool:
    return PurePath(name).suffix.lower() in (*SETTINGS, ".py")


def is_tokenizer_file(file: PurePath) -> bool:
    return bool(_TOKENIZER.search(file.name.lower())) and not is_named_like_data(file.name)


def why_it_stays(file: Path, root: Path, flag: str = "", in_a_package: bool = False) -> str | None:
    """The reason not to ship a file of the project in ``root``, if there is one.

    ``flag`` is the script's flag that names the file. Only names, sizes and JSON's shape are
    looked at, so the recipe also lists what it ships.
    """
    name, suffix, size = file.name.lower(), file.suffix.lower(), file.stat().st_size
    path, target = file.relative_to(root), file.resolve()
    if is_hidden(path) or target.name.startswith("."):
        return HIDDEN
    if suffix in _ROWS:
        return DATA
    if _CREDENTIAL.search(name):
        return LARGE if size > SMALL else CREDENTIAL
    if suffix in _CODE:
        return None
    is_inside = target.is_relative_to(root.resolve())
    if not is_inside or is_hidden(target.relative_to(root.resolve())):
        return LARGE if size > SMALL else LINK
    if is_tokenizer_file(file):
        return None
    stem = words_of(name.partition(".")[0])
    # In a package, a folder called data is the usual place for its own small files.
    in_data_folder = not in_a_package and any(map(is_a_data_folder, path.parents))
    may_be_data = in_data_folder or is_named_like_data(name) or is_named_like_data(flag)
    if size > SMALL:
        return DATA if may_be_data else LARGE
    if suffix in SETTINGS:
        return DATA if suffix == ".json" and _holds_rows(file, may_be_data) else None
    if (stem and stem <= _DATA_WORDS) or is_named_like_data(flag):
        return DATA
    is_long_text = suffix in (".txt", "") and size > SMALL // 16 and not in_a_package
    return UNSURE if may_be_data or is_long_text or _DATA_OR_WEIGHTS.search(name) else None


def _holds_rows(file: Path, may_be_data: bool) -> bool:
    def are_rows(value: object) -> bool:
        return isinstance(value, list) and any(isinstance(row, dict | list) for row in value)

    try:
        content = json.loads(file.read_bytes())
    except json.JSONDecodeError as error:
        return error.msg == "Extra data"  # JSON Lines
    except (ValueError, RecursionError):
        return False
    if isinstance(content, dict):
        return may_be_data and any(map(are_rows, content.values()))
    return may_be_data or are_rows(content)
