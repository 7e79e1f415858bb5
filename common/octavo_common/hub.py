"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import time
from pathlib import Path
from typing import Any

from huggingface_hub import RepoFile, errors, hf_hub_download, list_repo_tree, snapshot_download
from tqdm import tqdm

from octavo_common.errors import FatalError, first_line


class _Progress(tqdm):  # type: ignore[misc]
    """A download progress bar that appears only on a terminal, and only after a second."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        self._shown_from = time.monotonic() + 1
        super().__init__(*arguments, **settings | {"delay": 1, "disable": None})

    def display(self, *arguments: Any, **settings: Any) -> Any:
        # huggingface_hub redraws a bar when it closes it, even before `delay` has passed.
        is_due = self.n and time.monotonic() > self._shown_from
        return is_due and super().display(*arguments, **settings)


def fetch(source: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the folder of a model's files. For a Hub model, downloads those in `patterns`.

    A Hub model's folder is named after its commit.
    """
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_file():
        raise FatalError(f"{source} is a file: give the model's folder")
    if source.startswith(("/", ".", "~")):
        raise FatalError(f"the model folder {source} does not exist")
    try:
        # The commit is that of config.json, as in transformers. A mirror's API may name a newer
        # one, whose files it does not have.
        config = hf_hub_download(source, "config.json", revision=revision, tqdm_class=_Progress)
        return Path(
            snapshot_download(
                source,
                revision=Path(config).parent.name,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                tqdm_class=_Progress,
            )
        )
    except errors.GatedRepoError as error:
        raise FatalError(
            f"{source} is gated: accept its terms on huggingface.co, and set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FatalError(f"{source} has no revision {revision}") from error
    except errors.RemoteEntryNotFoundError as error:
        raise FatalError(f"{source} has no config.json") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise FatalError(
            f"{source} is neither a folder nor a model on the Hub (a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:  # network, disk and Hub errors share no narrower base class
        raise FatalError(f"cannot download {source}: {first_line(error)}") from error


def file_hashes(source: str, commit: str) -> dict[str, str]:
    """The SHA-256 hash of each large file of a Hub model. Empty if the Hub cannot be asked."""
    try:
        files = list(list_repo_tree(source, revision=commit))
    except Exception:  # as in `fetch`; a model in the cache is served without the Hub
        return {}
    return {file.path: file.lfs.sha256 for file in files if isinstance(file, RepoFile) and file.lfs}
