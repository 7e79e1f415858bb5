"""Finds a model's files, in a folder or on the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from tqdm import tqdm

from octavo_common.errors import FatalError, first_line


class _Progress(tqdm):  # type: ignore[misc]
    """Shows only for a real download, and only on a terminal."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"delay": 1, "disable": None})


def fetch(source: str, revision: str | None, patterns: list[str]) -> Path:
    """The folder that holds the model's files, with those that match `patterns` downloaded.

    A Hub model's folder is named after its commit.
    """
    if Path(source).is_dir():
        return Path(source)
    if source.startswith(("/", ".", "~")):
        raise FatalError(f"the model folder {source} does not exist")
    try:
        return Path(
            snapshot_download(
                source,
                revision=revision,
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
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise FatalError(
            f"{source} is neither a folder nor a model on the Hub (a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:  # the network, the disk and the Hub each raise their own kinds
        raise FatalError(f"cannot download {source}: {first_line(error)}") from error
