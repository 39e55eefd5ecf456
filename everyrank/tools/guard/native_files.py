"""Libraries that open files in C, C++ or Rust. Each gets the overlay's path instead."""

import inspect
import os
import shutil
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from everyrank.tools.guard.overlay import Overlay
from everyrank.tools.guard.patching import Wrapper, wrap
from everyrank.tools.guard.real import real_os

#: What a function does with its path. One that updates needs the content that is there.
READS, WRITES, UPDATES, FILLS_FOLDER = "reads", "writes", "updates", "fills a folder"
#: A larger real file is not copied for a memory map, unless the map is flushed.
LARGE_FILE_BYTES = 2**26

Use = str | Callable[[tuple[Any, ...], dict[str, Any]], str]


def _by_mode(position: int) -> Use:
    def use(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        mode = args[position] if args[position:] else kwargs.get("mode")
        return READS if mode in (None, "r", "rb") else WRITES if mode in ("w", "wb") else UPDATES

    return use


def _by_sharing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return UPDATES if (args[1] if args[1:] else kwargs.get("shared")) else READS


#: The module, the function, the position and the name of its path, and what it does with that.
_FUNCTIONS: list[tuple[str, str, int, str, Use]] = [
    # torch.save and torch.export.save, then TorchScript, the profiler and init_method="file://".
    ("torch", "_C.PyTorchFileWriter.__init__", 1, "file_name", WRITES),
    ("torch", "_C.PyTorchFileReader.__init__", 1, "file_name", READS),
    ("torch", "UntypedStorage.from_file", 0, "filename", _by_sharing),
    ("torch", "from_file", 0, "filename", _by_sharing),
    ("torch", "_C.ScriptModule.save", 1, "filename", WRITES),
    ("torch", "_C.ScriptModule._save_for_mobile", 1, "filename", WRITES),
    ("torch", "_C.ScriptFunction.save", 1, "filename", WRITES),
    ("torch", "_C.import_ir_module", 1, "filename", READS),
    ("torch", "_C._autograd._ProfilerResult.save", 1, "path", WRITES),
    ("torch", "_C._distributed_c10d.FileStore.__init__", 1, "file_name", UPDATES),
    ("torchvision.io.image", "read_file", 0, "path", READS),
    ("torchvision.io.image", "write_file", 0, "filename", WRITES),
    ("safetensors", "safe_open", 0, "filename", READS),
    ("safetensors", "serialize_file", 1, "filename", WRITES),
    ("tokenizers", "Tokenizer.from_file", 0, "path", READS),
    ("tokenizers", "Tokenizer.save", 1, "path", WRITES),
    ("tokenizers", "models.Model.save", 1, "folder", FILLS_FOLDER),
    ("sentencepiece", "SentencePieceProcessor.LoadFromFile", 1, "arg", READS),
    ("huggingface_hub.file_download", "xet_get", 0, "incomplete_path", UPDATES),
    ("pyarrow", "memory_map", 0, "path", _by_mode(1)),
    ("pyarrow", "create_memory_map", 0, "path", WRITES),
    ("pyarrow", "OSFile", 0, "path", _by_mode(1)),
    ("pyarrow", "input_stream", 0, "source", READS),
    ("pyarrow", "output_stream", 0, "source", WRITES),
    ("pyarrow", "ipc.RecordBatchFileReader.__init__", 1, "source", READS),
    ("pyarrow", "ipc.RecordBatchFileWriter.__init__", 1, "sink", WRITES),
    ("pyarrow", "ipc.RecordBatchStreamReader.__init__", 1, "source", READS),
    ("pyarrow", "ipc.RecordBatchStreamWriter.__init__", 1, "sink", WRITES),
    ("pyarrow.csv", "read_csv", 0, "input_file", READS),
    ("pyarrow.csv", "write_csv", 1, "output_file", WRITES),
    ("pyarrow.feather", "read_table", 0, "source", READS),
    ("pyarrow.feather", "write_feather", 1, "dest", WRITES),
    ("pyarrow.parquet", "read_table", 0, "source", READS),
    ("pyarrow.parquet", "ParquetFile.__init__", 1, "source", READS),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", WRITES),
    ("h5py", "File.__init__", 1, "name", _by_mode(2)),
    ("cv2", "imread", 0, "filename", READS),
    ("cv2", "imwrite", 0, "filename", WRITES),
    # A program cannot start in a folder that only the view has.
    ("subprocess", "Popen.__init__", 10, "cwd", READS),
]


class _Libraries:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        #: For each private memory map, the file that it stands for, and its offset in that.
        self._private_maps: weakref.WeakKeyDictionary[Any, tuple[str, int]]
        self._private_maps = weakref.WeakKeyDictionary()

    def _location(self, path: Any, use: str) -> Any:
        if not isinstance(path, str | bytes | os.PathLike) or not _is_local(path):
            return path
        absolute = self._overlay.view.absolute(path)
        if use == READS:
            return self._for_reading(path, absolute)
        if use == FILLS_FOLDER:
            location = self._overlay.for_new_files(absolute)
        else:
            location = self._overlay.for_writing(absolute, keep_content=use == UPDATES)
        return _typed_like(path, location)

    def _for_reading(self, path: Any, absolute: str) -> Any:
        try:
            location = self._overlay.for_native_reading(absolute)
        except OSError:  # so that the library raises its own kind of error
            return _typed_like(path, f"{self._overlay.view.upper_root}/missing{absolute}")
        with suppress(OSError):  # keep a link's own name: its ending may tell the format
            if os.path.samestat(real_os.stat(path), real_os.stat(location)):
                return path
        return _typed_like(path, location)

    def redirecting(self, position: int, keyword: str, use: Use) -> Wrapper:
        def wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
            how = use if isinstance(use, str) else use(args, kwargs)
            if not _is_local_file_system(kwargs.get("filesystem")):
                return original(*args, **kwargs)
            if args[position:]:
                location = self._location(args[position], how)
                args = (*args[:position], location, *args[position + 1 :])
            elif keyword in kwargs:
                kwargs[keyword] = self._location(kwargs[keyword], how)
            return original(*args, **kwargs)

        return wrapper

    def connect_sqlite(self, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        url = urlsplit(name) if kwargs.get("uri") and name.startswith("file:") else None
        path, mode = (unquote(url.path), parse_qs(url.query).get("mode")) if url else (name, None)
        if path in ("", ":memory:") or mode == ["memory"]:
            return original(database, *args, **kwargs)
        # With a write-ahead log, the newest rows are in that, and even a reader writes beside it.
        use = READS if mode == ["ro"] and not _has_write_ahead_log(path) else UPDATES
        for log in (f"{path}-wal", f"{path}-journal"):
            if use == UPDATES and os.path.exists(log):
                self._location(log, UPDATES)
        location = self._location(path, use)
        return original(f"file:{quote(location)}?{url.query}" if url else location, *args, **kwargs)

    def map_array(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """``numpy.memmap`` opens for writing by default, also a data set that is only read."""
        call = inspect.signature(original).bind(*args, **kwargs)
        file = call.arguments["filename"]
        updates = call.arguments.get("mode", "r+") in ("r+", "readwrite")
        if not (updates and isinstance(file, str | os.PathLike) and self._is_large_and_real(file)):
            return original(*args, **kwargs)
        call.arguments["mode"] = "c"  # NumPy's copy on write, in memory
        try:
            array = original(*call.args, **call.kwargs)
        except ValueError:  # the shape is larger than the file, which has to grow
            return original(*args, **kwargs)
        start = array.offset + array.nbytes - len(array._mmap)
        self._private_maps[array._mmap] = (self._overlay.view.absolute(file), start)
        return array

    def flush_array(self, original: Any, array: Any) -> None:
        if array._mmap is None or array._mmap not in self._private_maps:
            return original(array)
        path, start = self._private_maps[array._mmap]
        with open(path, "r+b") as file:
            file.seek(start)
            array._mmap.seek(0)
            shutil.copyfileobj(array._mmap, file)

    def _is_large_and_real(self, file: Any) -> bool:
        view = self._overlay.view
        entry = view.find(view.absolute(file))
        is_real = entry.is_file and entry.lower is not None and not entry.direct
        return is_real and os.path.getsize(file) > LARGE_FILE_BYTES


def _is_local(path: Any) -> bool:
    """Neither a URL, nor the bytes of a file that some readers take in place of its path."""
    name = os.fsencode(path)
    return bool(name) and b"\0" not in name and b"://" not in name


def _is_local_file_system(pyarrow_or_fsspec: object) -> bool:
    return pyarrow_or_fsspec is None or type(pyarrow_or_fsspec).__name__ == "LocalFileSystem"


def _typed_like(path: Any, location: str) -> Any:
    if isinstance(path, bytes):
        return os.fsencode(location)
    return location if isinstance(path, str) else Path(location)


def _has_write_ahead_log(database: str) -> bool:
    """By the file format's version in the header, which is 2 if it has."""
    if not os.path.isfile(database):
        return False
    with open(database, "rb") as file:
        return file.read(20)[18:] == b"\2\2"


def install(overlay: Overlay) -> None:
    libraries = _Libraries(overlay)
    for module, function, position, keyword, use in _FUNCTIONS:
        wrap(module, function, libraries.redirecting(position, keyword, use))
    wrap("sqlite3", "connect", libraries.connect_sqlite)
    wrap("numpy", "memmap.__new__", libraries.map_array)
    wrap("numpy", "memmap.flush", libraries.flush_array)
