"""`pl-train init DIR`: a starter project."""

import json
import os
import shlex
from pathlib import Path

from pl_train.errors import ConfigError

STARTER = Path(__file__).with_name("starter")
SCHEMA = "config.schema.json"
COPIED = ("config.yaml", "model.py")


def init(folder: Path) -> None:
    if taken := [name for name in (*COPIED, SCHEMA) if os.path.lexists(folder / name)]:
        raise ConfigError(f"{folder} already holds {', '.join(taken)}, and init overwrites nothing. Name a new folder.")
    from pl_train.commands.completion import json_schema  # after the refusal, as it takes seconds to import

    contents = {name: (STARTER / name).read_bytes() for name in COPIED}
    contents[SCHEMA] = json.dumps(json_schema(), indent=1).encode() + b"\n"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            with (folder / name).open("xb") as file:
                file.write(content)
    except OSError as error:
        raise ConfigError(f"Cannot write in {folder}: {error.strerror}.") from None
    print(f"Wrote {', '.join(contents)} in {folder}. Next:")
    if folder.resolve() != Path.cwd():
        print(f"  cd {shlex.quote(str(folder))}")
    print("  pl-train check --config config.yaml\n  pl-train fit --config config.yaml")
