"""Uploading a folder to the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from lit_dlm.errors import UserError, first_line
from lit_dlm.program import installed


def check_repository(name: str) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise UserError(f"--push_to_hub needs a name such as you/model. {first_line(error)}") from error


def upload(folder: Path, name: str) -> str:
    """Returns the repository's address. A new one is private, as nobody has checked the weights' licence."""
    try:
        repository = huggingface_hub.create_repo(name, private=True, exist_ok=True)
        huggingface_hub.upload_folder(repo_id=repository.repo_id, folder_path=folder)
    except Exception as error:  # Its transports have no base class in common.
        raise UserError(
            f"The upload to {name} failed ({first_line(error)}). It needs a token that may write there: "
            f"see `{installed('hf', 'auth', 'login')}`. The export is whole, so to try again, run only: "
            f"{installed('hf', 'upload', name, folder.resolve(), '.', '--private')}"
        ) from error
    return str(repository)
