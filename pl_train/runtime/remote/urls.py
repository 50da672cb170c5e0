"""Maps URLs to the paths of their local copies, and back. Nothing here touches a file or the network."""

import os
import re
from pathlib import Path

from pl_train.errors import ConfigError
from pl_train.runtime.files import local_path

URL = re.compile(r"([a-zA-Z][\w+.-]+):/(.*)", re.DOTALL)  # Path has made "s3:/a" of "s3://a"
RUN, FILE = "@run", "@file"  # the folder of a copy, under the URL's own parts
# It is the same on every machine from here on, so one rank can read another's paths.
COPY = re.compile(rf".*?/pl-train/remote/([^/]+)/(.+?)/(?:{RUN}(/.*)?|{FILE}(?:/[^/]+)?)", re.DOTALL)
Place = str | os.PathLike[str]


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().resolve() / "pl-train" / "remote"


def checked(given: Place, key: str) -> str | Path:
    """What the user has given for `key`: a URL in its plain form, or a path."""
    if not (match := URL.fullmatch(os.fspath(given))):
        return local_path(given, key)
    scheme, rest = match[1].lower(), match[2].strip("/")
    if scheme == "file":
        return local_path(f"/{rest}", key)
    if "?" in rest or re.match("[^/]*:[^/]*@", rest):
        raise ConfigError(
            f"{key}: a URL with a password or a `?` would put credentials in the run's files. Leave that part out, "
            "and give them where the storage library looks for them."
        )
    if any(part in ("", ".", "..") or part.startswith("@") for part in rest.split("/")):
        raise ConfigError(f"{key}: '{match[0]:.100}' has a part that is empty, `.` or `..`, or that begins with `@`.")
    local_path(f"/{rest}", key)  # for its limits
    return f"{scheme}://{rest}"


def home_of(url: str) -> Path:
    """The folder for the copy of `url`, and for what is known about it."""
    return cache() / url.replace("://", "/", 1)


def run_path(given: Place, key: str) -> Path:
    """The directory that commands use for the run at `given`."""
    place = checked(given, key)
    return place if isinstance(place, Path) else home_of(place) / RUN


def url_of(path: Path) -> str | None:
    match = COPY.fullmatch(str(path))
    return f"{match[1]}://{match[2]}{match[3] or ''}" if match else None


def relocated(text: str) -> str:
    """If `text` is a path in another machine's copy, the same in this one's."""
    return f"{cache()}/{text[match.start(1) :]}" if (match := COPY.fullmatch(text)) else text


def shown(path: Path) -> str:
    """As the user knows it."""
    return url_of(path) or str(path)


def is_inside(given: Place, key: str, folder: Path) -> bool:
    if isinstance(place := checked(given, key), Path):
        return place.resolve().is_relative_to(folder.resolve())
    return f"{place}/".startswith(f"{url_of(folder)}/")


def join(folder: Place, name: Place) -> str:
    return f"{folder}/{name}" if URL.fullmatch(os.fspath(folder)) else str(Path(folder, name))
