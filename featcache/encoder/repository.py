"""A published encoder's files: a repository on the Hugging Face hub, or a local folder."""

from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from featcache.encoder.hub import OFFLINE_ADVICE, explained, statuses_behind
from featcache.encoder.protocol import shown_path
from featcache.errors import FeatcacheError, name_some
from featcache.textfiles import read_json

HUB = "hf-hub:"
CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
# transformers and timm publish the same weights under the first pair, and open_clip under the second.
PLAIN_CHECKPOINTS = ["model.safetensors", "pytorch_model.bin"]
OPEN_CLIP_CHECKPOINTS = ["open_clip_model.safetensors", "open_clip_pytorch_model.bin"]


@dataclass(frozen=True)
class Repository:
    """`place` is ORG/REPO, or the folder's absolute path. `name` is fit to share."""

    place: str
    name: str
    is_local: bool

    @classmethod
    def on_hub(cls, name: str) -> "Repository":
        return cls(name.removeprefix(HUB), HUB + name.removeprefix(HUB), is_local=False)

    @classmethod
    def in_folder(cls, folder: Path) -> "Repository":
        return cls(str(folder.absolute()), shown_path(folder), is_local=True)

    @property
    def location(self) -> str | None:
        return self.place if self.is_local else None

    @property
    def address(self) -> str:
        """As open_clip and timm take it."""
        return f"local-dir:{self.place}" if self.is_local else HUB + self.place

    def json(self, file_name: str) -> dict[str, Any]:
        """Empty if the repository has no such file."""
        path = Path(self.place, file_name) if self.is_local else self._download(file_name)
        content = read_json(path) if path and path.is_file() else None
        return content if isinstance(content, dict) else {}

    def checkpoints(self) -> list[str]:
        """Of a local folder."""
        files = Path(self.place).iterdir()
        names = sorted(path.name for path in files if path.suffix in CHECKPOINT_SUFFIXES)
        if not names:
            raise FeatcacheError(f"{self.place} holds no weights. {OFFLINE_ADVICE}")
        return names

    def only_checkpoint(self, names: list[str]) -> Path:
        """The libraries would silently take the first of several."""
        if len(names) > 1 and names not in (PLAIN_CHECKPOINTS, OPEN_CLIP_CHECKPOINTS):
            raise FeatcacheError(
                f"{self.place} holds several checkpoints: {name_some(names)}. Keep one."
            )
        return Path(self.place, names[0])

    def _download(self, file_name: str) -> Path | None:
        with explained(self.name):
            try:
                return Path(hf_hub_download(self.place, file_name))
            except (HfHubHTTPError, LocalEntryNotFoundError) as error:
                # A mirror's 404 lacks the hub's own headers, and so comes as another error's cause.
                absent = HTTPStatus.NOT_FOUND in statuses_behind(error)
                # With no network, a repository that was used before has left all that it holds.
                used_before = isinstance(try_to_load_from_cache(self.place, "config.json"), str)
                if not (absent or (isinstance(error, LocalEntryNotFoundError) and used_before)):
                    raise
        return None
