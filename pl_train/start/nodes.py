"""Gives the other nodes what rank 0 has chosen, where the run is at a URL."""

from pl_train.feature import Start
from pl_train.runtime.remote import places, urls
from pl_train.runtime.run_dir import RunDir


def share_with_other_nodes(start: Start) -> Start:
    """Upload what this machine alone has of a run in object storage."""
    if start.uploader:
        start.uploader.catch_up()
    return start


def fetch_from_first_node(start: Start, command: str) -> None:
    """Replace the paths of rank 0's local copies with this machine's."""
    if url := start.run_dir.url:
        start.run_dir = RunDir(places.locate_run(url, "run.dir"))
        places.fetch_for(command, start.run_dir.path)
    if start.ckpt_path and (url := urls.url_of(start.ckpt_path)):
        start.ckpt_path = places.locate(url, "ckpt_path")
