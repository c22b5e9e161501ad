"""Pushing an export to the Hugging Face Hub. The token is the Hub library's own, from `hf auth login` or HF_TOKEN."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainwright.backend.errors import InputError, refusal


def require_pushable(repository: str, public: bool) -> None:
    """Before any work is spent. It changes nothing on the Hub."""
    from huggingface_hub import HfApi, errors, get_token
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repository)
        named_in_full = "/" in repository
    except errors.HFValidationError:
        named_in_full = False
    if not named_in_full:
        raise refusal("push", "needs a repository's name, such as owner/model.")
    if not get_token():
        raise refusal("push", "needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")
    with _explained(repository, "Check the network and `hf auth login`."):
        try:
            found = HfApi().model_info(repository, timeout=30)
        except errors.RepositoryNotFoundError:
            return
    if bool(found.private) == public:
        state, flag = ("private", "Leave out") if found.private else ("public", "Add")
        raise refusal(repository, f"exists and is {state}. {flag} --public, or name another repository.")
    if any(file.rfilename != ".gitattributes" for file in found.siblings or ()):
        raise refusal(repository, "already holds files, and nothing is overwritten. Name another repository.")


def push_folder(folder: Path, repository: str, public: bool, message: str) -> str:
    """Returns the model's address."""
    from huggingface_hub import HfApi

    require_pushable(repository, public)  # Again, since the export may have waited for hours.
    with _explained(repository, f"The export in {folder} is complete, and a retry of its job only pushes it."):
        hub = HfApi()
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        hub.upload_folder(repo_id=repository, folder_path=folder, commit_message=message)
    return str(address)


@contextmanager
def _explained(repository: str, advice: str) -> Iterator[None]:
    from huggingface_hub import get_token

    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The library's HTTP client and uploader raise errors with no common base.
        cause = " ".join((getattr(error, "server_message", None) or str(error) or type(error).__name__).split())
        if token := get_token():  # A server or a proxy may quote the request.
            cause = cause.replace(token, "…")
        raise refusal(repository, f"could not be pushed to ({cause:.300}). {advice}") from None
