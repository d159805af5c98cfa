"""`export --push-to-hub`."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HTTPError, RepositoryNotFoundError

from forktune.data import progress
from forktune.data.errors import InputError, first_line
from forktune.data.log import log
from forktune.engine.errors import RunFailure

# Left from an earlier upload, these would be loaded in place of the new weights.
_REPLACED = ["model*.safetensors", "model.safetensors.index.json", "adapter_*", "reward_head.safetensors"]


def checked_repo(name: str, is_public: bool) -> str:
    """Return the repository's whole id. Call this before the export, so that a mistake costs no work."""
    api = huggingface_hub.HfApi()
    with _explaining(InputError, f"--push-to-hub {name}", "Check the name, and log in with `hf auth login`."):
        huggingface_hub.utils.validate_repo_id(name)
        user = api.whoami()["name"]
        repo = name if "/" in name else f"{user}/{name}"
        try:
            is_private = api.repo_info(repo).private
        except RepositoryNotFoundError:
            return repo
    if is_private and is_public:
        raise InputError(f"{repo} exists, and is private. Remove --public, and change that in its settings.")
    if not is_private and not is_public:
        raise InputError(f"{repo} exists, and is public. Add --public to upload there, or name another.")
    return repo


def upload(folder: Path, repo: str, is_public: bool, step: int) -> None:
    api = huggingface_hub.HfApi()
    again = shlex.join(["hf", "upload", repo, str(folder), *([] if is_public else ["--private"])])
    fix = f"The export is whole. Upload it with: {again}"
    with _explaining(RunFailure, f"The upload to {repo} failed", fix), progress.task(f"Uploading to {repo}"):
        address = api.create_repo(repo, private=not is_public, exist_ok=True)
        api.upload_folder(
            repo_id=repo,
            folder_path=folder,
            commit_message=f"Upload the model of step {step}",
            delete_patterns=_REPLACED,
        )
    log.info(f"Uploaded it to {address}, which is {'public' if is_public else 'private'}.")


@contextlib.contextmanager
def _explaining(kind: type[Exception], opening: str, fix: str) -> Iterator[None]:
    try:
        yield
    except (HTTPError, OSError, ValueError) as error:
        raise kind(f"{opening}: {first_line(error).rstrip('.')}. {fix}") from None
