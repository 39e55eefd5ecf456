"""Pushes to the Hugging Face Hub seem to succeed, and send nothing. Downloads go on as usual."""

import inspect
import sys
from concurrent.futures import Future
from typing import Any

from everyrank.tools.guard.patching import returning, when_imported, wrap, wrap_now

#: The methods of ``HfApi`` that make a commit, and those that change the Hub in another way.
_COMMITS = (
    "create_commit",
    "delete_file",
    "delete_files",
    "delete_folder",
    "upload_file",
    "upload_folder",
)
_OTHER_CHANGES = (
    "batch_bucket_files",
    "copy_files",
    "create_branch",
    "create_bucket",
    "create_tag",
    "delete_branch",
    "delete_bucket",
    "delete_repo",
    "delete_tag",
    "move_repo",
    "permanently_delete_lfs_files",
    "preupload_lfs_files",
    "super_squash_history",
    "sync_bucket",
    "update_repo_settings",
    "upload_large_folder",
)
#: The repositories that the script believes it has created.
_created: set[str] = set()


def install() -> None:
    when_imported("huggingface_hub.hf_api", _disarm)
    wrap("huggingface_hub.repocard", "RepoCard.load", _load_card)
    wrap("huggingface_hub.repocard", "RepoCard.validate", returning(None))
    # These read from the repository between their commits.
    for name in ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        wrap("datasets", f"{name}.push_to_hub", _commit)


def _disarm(module: Any) -> None:
    wrappers = {
        "create_repo": _create_repo,
        **dict.fromkeys(_COMMITS, _commit),
        **dict.fromkeys(_OTHER_CHANGES, returning(None)),
    }
    for name, wrapper in wrappers.items():
        wrap_now(module.HfApi, name, wrapper)
        if hasattr(module, name):  # the functions of the package are bound methods of one HfApi
            setattr(module, name, getattr(module.api, name))


def _arguments(original: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return inspect.signature(original).bind(*args, **kwargs).arguments


def _address(repo_id: str) -> str:
    endpoint = sys.modules["huggingface_hub.constants"].ENDPOINT
    return f"{endpoint}/{repo_id if '/' in repo_id else f'nobody/{repo_id}'}"


def _create_repo(original: Any, *args: Any, **kwargs: Any) -> Any:
    repo_id = _arguments(original, *args, **kwargs)["repo_id"]
    url = sys.modules["huggingface_hub.hf_api"].RepoUrl(_address(repo_id))
    _created.add(url.repo_id)
    return url


def _commit(original: Any, *args: Any, **kwargs: Any) -> Any:
    arguments, revision = _arguments(original, *args, **kwargs), "0" * 40
    commit = sys.modules["huggingface_hub.hf_api"].CommitInfo(
        commit_url=f"{_address(arguments['repo_id'])}/commit/{revision}",
        commit_message=arguments.get("commit_message") or "",
        commit_description="",
        oid=revision,
    )
    if not arguments.get("run_as_future"):
        return commit
    future: Future[Any] = Future()
    future.set_result(commit)
    return future


def _load_card(original: Any, kind: Any, repo_id_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    """``push_to_hub`` creates a repository, and then asks it for a model card to update."""
    errors = sys.modules["huggingface_hub.errors"]
    try:
        return original(kind, repo_id_or_path, *args, **kwargs)
    except errors.RepositoryNotFoundError:
        if repo_id_or_path in _created:
            raise errors.EntryNotFoundError(f"{repo_id_or_path} has no README.md") from None
        raise
