"""Small files by location, whether that is a local path or an s3:// URI."""

from pathlib import Path

from ftrun.settings import is_s3
from ftrun.storage.files import write_atomically


def entries(folder: str) -> dict[str, int]:
    """The size of each thing directly in a folder, by name. A missing folder has none."""
    if not is_s3(folder):
        try:
            return {path.name: path.stat().st_size for path in Path(folder).iterdir() if path.exists()}
        except (FileNotFoundError, NotADirectoryError):
            return {}
    from ftrun.storage import s3

    with s3.explained(folder):
        try:
            listed = s3.filesystem().ls(folder, detail=True)
        except FileNotFoundError:
            return {}
    return {entry["name"].rpartition("/")[2]: entry["size"] for entry in listed}


def read(location: str) -> bytes | None:
    if not is_s3(location):
        try:
            return Path(location).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
    from ftrun.storage import s3

    with s3.explained(location):
        try:
            return s3.filesystem().cat_file(location)
        except FileNotFoundError:
            return None


def write(location: str, content: bytes) -> None:
    if not is_s3(location):
        return write_atomically(Path(location), content)
    from ftrun.storage import s3

    s3.write_bytes(location, content)


def delete(location: str) -> None:
    if not is_s3(location):
        return Path(location).unlink(missing_ok=True)
    from ftrun.storage import s3

    s3.remove(location)
