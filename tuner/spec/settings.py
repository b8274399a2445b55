"""Settings, read from the environment each time they are needed."""

import os
from pathlib import Path


def cache_dir() -> Path:
    if given := os.environ.get("TUNER_CACHE_DIR"):
        return Path(given).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("cutedsl-tuner")
