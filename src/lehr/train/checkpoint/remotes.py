"""The places that a mirror can lie in: a Hub bucket, a Hub repository, or anything that fsspec reaches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from lehr.console import warn
from lehr.data.io.network import ACCESS_DENIED, http_status, hub_token, one_line
from lehr.data.io.remote import BUCKETS
from lehr.disk import remove
from lehr.errors import LehrError


class Remote(Protocol):
    """One run's remote folder, as a Mirror uses it.

    A method that cannot tell its answer raises an error. That is a LehrError if trying again is of no use.
    """

    def files(self) -> set[str]:
        """List the files in the folder and in its subfolders, as relative paths."""

    def get(self, name: str, target: Path) -> None:
        """Download a file."""

    def change(self, add: Mapping[str, Path], delete: Sequence[str]) -> None:
        """Upload, then delete, each in the order given, or else all in one step."""


def open_remote(url: str) -> Remote:
    """Choose the backend for a URL."""
    if url.startswith(BUCKETS):
        return HubBucket(url)
    return HubFolder(url) if url.startswith("hf://") else FsspecFolder(url)


class FsspecFolder:
    """A folder on any file system. Credentials are the file system's own business."""

    def __init__(self, url: str) -> None:
        import fsspec

        try:
            self.fs, self.root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise LehrError(f"params.yaml: runtime.mirror: {error}") from None

    def files(self) -> set[str]:
        """List the files with `ls`, since `find` and `exists` take an error for an absence."""
        self.fs.invalidate_cache()
        try:
            entries = self.fs.ls(self.root, detail=True)
        except FileNotFoundError:
            return set()
        files = set()
        for entry in entries:
            name = PurePosixPath(entry["name"]).name
            if entry["type"] != "directory":
                files.add(name)
            elif name.startswith("step-"):
                inside = self.fs.ls(f"{self.root}/{name}", detail=False)
                files |= {f"{name}/{PurePosixPath(path).name}" for path in inside}
        return files

    def get(self, name: str, target: Path) -> None:
        """Copy a file here."""
        self.fs.get_file(f"{self.root}/{name}", str(target))

    def change(self, add: Mapping[str, Path], delete: Sequence[str]) -> None:
        """Copy and delete, a file at a time."""
        for name, source in add.items():
            target = f"{self.root}/{name}"
            self.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
            self.fs.put_file(str(source), target)
        for name in delete:
            self.fs.rm_file(f"{self.root}/{name}")
        for folder in {name.partition("/")[0] for name in delete}:
            with suppress(OSError):  # It is not empty, or the file system has no folders.
                self.fs.rmdir(f"{self.root}/{folder}")


class HubBucket:
    """A folder of `hf://buckets/OWNER/NAME`. A bucket has no history. One that is missing is made, privately."""

    def __init__(self, url: str) -> None:
        owner, name, self.root = url.removeprefix(BUCKETS).split("/", 2)
        self.bucket = f"{owner}/{name}"
        self.api = _hub_client(self.bucket)

    def files(self) -> set[str]:
        """List the files. Only the Hub's own word that the bucket is missing counts as that."""
        from huggingface_hub.errors import BucketNotFoundError

        with _needing_access(self.bucket):
            try:
                tree = list(self.api.list_bucket_tree(self.bucket, self.root, recursive=True))
            except BucketNotFoundError:  # Or it is hidden from this token, and then making it fails.
                self.api.create_bucket(self.bucket, private=True)
                return set()
        folder = f"{self.root}/"  # A prefix is plain text, so the listing for `base` has the files of `base2` too.
        paths = [entry.path for entry in tree if entry.type == "file"]
        return {path.removeprefix(folder) for path in paths if path.startswith(folder)}

    def get(self, name: str, target: Path) -> None:
        """Download a file."""
        self.api.download_bucket_files(self.bucket, [(f"{self.root}/{name}", target)], raise_on_missing_files=True)

    def change(self, add: Mapping[str, Path], delete: Sequence[str]) -> None:
        """Upload and delete a file at a time, since any part of a batch may fail while the rest succeeds."""
        for name, source in add.items():
            self.api.batch_bucket_files(self.bucket, add=[(source, f"{self.root}/{name}")])
        # Older clients do not report a file that the Hub refused, and an old checkpoint must not go before its heir.
        missing = set(add) - self.files()
        if missing:
            raise OSError(f"the Hub did not store {min(missing)}")
        for name in delete:
            self.api.batch_bucket_files(self.bucket, delete=[f"{self.root}/{name}"])


class HubFolder:
    """A folder of `hf://OWNER/NAME` or `hf://datasets/OWNER/NAME`. A repository that is missing is made, privately."""

    def __init__(self, url: str) -> None:
        self.kind = "dataset" if url.startswith("hf://datasets/") else "model"
        owner, name, self.root = url.removeprefix("hf://").removeprefix("datasets/").split("/", 2)
        self.repo = f"{owner}/{name}"
        self.api = _hub_client(self.repo)
        self.unwanted: set[str] = set()
        """The SHA-256 of each content that is still to be freed."""
        self.large_files: dict[str, str] = {}
        """The SHA-256 of each large file in the last listing, by its path in the repository."""

    def files(self) -> set[str]:
        """List the files. Only the Hub's own word that the folder or the repository is missing counts as that."""
        from huggingface_hub import RepoFile
        from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError

        with _needing_access(self.repo):
            try:
                tree = list(self.api.list_repo_tree(self.repo, self.root, recursive=True, repo_type=self.kind))
            except RemoteEntryNotFoundError:
                return set()
            except RepositoryNotFoundError:  # Or it is hidden from this token, and then making it fails.
                self.api.create_repo(self.repo, private=True, repo_type=self.kind)
                return set()
        self.large_files = _large_files(tree)
        return {entry.path.removeprefix(f"{self.root}/") for entry in tree if isinstance(entry, RepoFile)}

    def get(self, name: str, target: Path) -> None:
        """Download past the Hub's cache, which would keep a second copy."""
        scratch = target.with_name(".download")
        file = self.api.hf_hub_download(self.repo, f"{self.root}/{name}", repo_type=self.kind, local_dir=scratch)
        Path(file).rename(target)
        remove(scratch)

    def change(self, add: Mapping[str, Path], delete: Sequence[str]) -> None:
        """Make all changes in one commit, since the Hub limits the commits per hour."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        operations: list[Any] = [
            *(CommitOperationAdd(f"{self.root}/{name}", source) for name, source in add.items()),
            *(CommitOperationDelete(f"{self.root}/{name}") for name in delete),
        ]
        self.api.create_commit(self.repo, operations, commit_message=f"Mirror {self.root}", repo_type=self.kind)
        changed = [f"{self.root}/{name}" for name in (*add, *delete)]
        has_warned = bool(self.unwanted)
        self.unwanted.update(self.large_files[path] for path in changed if path in self.large_files)
        try:
            if self.unwanted:
                self._free_unwanted()
        except Exception as error:  # The upload has succeeded, so this is only a warning.
            if not has_warned:
                warn(
                    f"could not delete old checkpoints from {self.repo} for good, so they still count as storage. "
                    f"This is tried again after each upload. {one_line(error)}"
                )

    def _free_unwanted(self) -> None:
        """Delete for good the content of the files that this process has removed, and never anything else.

        A commit that deletes a large file removes only its pointer, and the content still counts as storage.
        """
        # The Hub stores equal files once, and a cooldown's checkpoint may equal its trunk's.
        refs = self.api.list_repo_refs(self.repo, repo_type=self.kind)
        for ref in (*refs.branches, *refs.tags):
            tree = self.api.list_repo_tree(self.repo, recursive=True, revision=ref.name, repo_type=self.kind)
            self.unwanted.difference_update(_large_files(tree).values())
        stored = self.api.list_lfs_files(self.repo, repo_type=self.kind)
        files = [file for file in stored if file.file_oid in self.unwanted]
        # Rewriting the history would rename the repository's commits, which the user may have pinned elsewhere.
        self.api.permanently_delete_lfs_files(self.repo, files, rewrite_history=False, repo_type=self.kind)
        self.unwanted.clear()


def _large_files(tree: Iterable[Any]) -> dict[str, str]:
    """Return the SHA-256 of each file of a listing that the Hub keeps outside git, by its path."""
    return {entry.path: entry.lfs.sha256 for entry in tree if getattr(entry, "lfs", None)}


def _hub_client(place: str) -> Any:
    from huggingface_hub import HfApi
    from huggingface_hub.utils import disable_progress_bars

    token = hub_token()
    if not token:
        raise LehrError(
            f"runtime.mirror needs a token that may write to {place}. Set HF_TOKEN, run `hf auth login`, or "
            "on Kaggle add a secret named HF_TOKEN."
        )
    disable_progress_bars()
    return HfApi(token=token)


@contextmanager
def _needing_access(place: str) -> Iterator[None]:
    """Make a refusal of the token an error that is not retried."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except HfHubHTTPError as error:
        if http_status(error) in ACCESS_DENIED:
            raise LehrError(f"The Hub token has no access to {place}. {one_line(error)}") from None
        raise
