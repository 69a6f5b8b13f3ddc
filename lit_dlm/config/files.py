"""Finding and reading config files."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lit_dlm
from lit_dlm.config.yaml_text import MAX_CONFIG_CHARACTERS, load_yaml
from lit_dlm.data.readers.text import open_text
from lit_dlm.errors import UserError, did_you_mean, require
from lit_dlm.storage.formats import CONFIG_FILE, LAST_CHECKPOINT, MODEL_FOLDER

SUFFIXES = (".yaml", ".yml")


def bundled_configs() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    package = Path(lit_dlm.__path__[0])
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def locate_config(name: str) -> Path:
    """A path, or a bundled config such as `tiny/block_dlm`."""
    bundled = bundled_configs() / name.removeprefix("configs/")
    for path in (Path(name).expanduser(), bundled, Path(f"{bundled}.yaml")):
        if path.exists() and not path.is_dir():
            return path
    names = (
        path.relative_to(bundled_configs()).with_suffix("").as_posix() for path in bundled_configs().rglob("*.yaml")
    )
    raise UserError(f"There is no config file {name}.{did_you_mean(name, names)}")


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # It may be a pipe. A character has at most four bytes.
            start = io.BytesIO(file.read(4 * (MAX_CONFIG_CHARACTERS + 2)))
        config = load_yaml(open_text(start).read(), str(path))
    except UnicodeError as error:
        raise UserError(f"{path} cannot be read: {error}; save it as UTF-8.") from error
    require(isinstance(config, dict), f"{path} must hold settings as `key: value` lines.")
    return config


def default_run_folder(config: Path) -> Path:
    return Path("runs") / f"{config.resolve().parent.name}-{config.stem}"


def config_of_run(name: str, beside: Sequence[Path]) -> Path | None:
    """The config that this name is, or whose run it is if that has saved nothing yet.

    A run that has not started is known by its default folder, among the bundled configs and those `beside` these.
    """
    if name.endswith(SUFFIXES):
        return locate_config(name)
    run = Path(name).expanduser()
    if run.is_file() or any((run / part).exists() for part in (MODEL_FOLDER, LAST_CHECKPOINT, "config.json")):
        return None
    if (run / CONFIG_FILE).is_file():
        return run / CONFIG_FILE
    if run.parent != Path("runs"):
        return None
    known = [
        *(other for config in beside for other in sorted(config.parent.iterdir())),
        *sorted(bundled_configs().rglob("*")),
    ]
    return next((one for one in known if one.suffix in SUFFIXES and default_run_folder(one) == run), None)
