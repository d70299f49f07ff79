"""The JSON checkpoint from which a stopped or killed watcher resumes."""

import base64
import json
import os
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np

from gpu_anomaly.monitoring.incidents import RunTransition
from gpu_anomaly.monitoring.log_tracking import IncidentTrackerState
from gpu_anomaly.persistence.registry import WATCH_STATE_CLASSES
from gpu_anomaly.persistence.serialization import decode_record, encode_record, pack_tree
from gpu_anomaly.pipeline.model import Model
from gpu_anomaly.utils.files import atomic_write

_CHECKPOINT_PREFIX = b'{"gpu_anomaly_state": 1, "delivery": '
_DELIVERY_CURSOR_WIDTH = 12


class WatchCheckpoint:
    """A watcher's progress, the outbox of events from the latest rows, and a delivery cursor.

    The file is replaced atomically. Only the cursor is updated in place: it is twice the number of
    delivered events, plus 1 while a delivery is in progress.
    """

    def __init__(self, path: str | os.PathLike[str], model: Model) -> None:
        self._path = Path(path)
        self._fingerprint = compute_model_fingerprint(model)

    def read(self) -> tuple[IncidentTrackerState | None, list[RunTransition], int]:
        """Return the progress (None for an absent or empty file), the outbox and the cursor."""
        content = self._path.read_bytes() if self._path.exists() else b""
        if not content:
            return None, [], 0
        if not content.startswith(_CHECKPOINT_PREFIX):
            raise ValueError(f"{self._path} is not a watcher's state file. Use another path.")
        try:
            document = json.loads(content)
            fingerprint = document["model"]
            if fingerprint == self._fingerprint:
                progress, outbox = (
                    decode_record(document[key], _decode_base64_array, WATCH_STATE_CLASSES)
                    for key in ("progress", "outbox")
                )
                return progress, outbox, int(document["delivery"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{self._path} is damaged. Delete it to reset the state.") from error
        raise ValueError(
            f"{self._path} is the state of another model: expected fingerprint "
            f"{self._fingerprint}, got {fingerprint}. Use another path, or delete the file."
        )

    def write(
        self, progress: IncidentTrackerState, outbox: list[RunTransition], cursor: int
    ) -> None:
        document = {
            "model": self._fingerprint,
            "progress": encode_record(progress, _encode_base64_array),
            "outbox": encode_record(outbox, _encode_base64_array),
        }
        members = json.dumps(document).encode().removeprefix(b"{")
        with atomic_write(self._path) as file:
            file.write(_CHECKPOINT_PREFIX + _encode_delivery_cursor(cursor) + b"," + members)

    def write_delivery_cursor(self, cursor: int) -> None:
        """Overwrite the delivery cursor in place."""
        with self._path.open("r+b", buffering=0) as file:
            file.seek(len(_CHECKPOINT_PREFIX))
            file.write(_encode_delivery_cursor(cursor))


def compute_model_fingerprint(model: Model) -> str:
    """Hash the serialized scorer and the column names. No source name affects the result."""
    tree, arrays = pack_tree({"scorer": model.scorer})
    digest = blake2b(json.dumps([tree, model.schema.names]).encode(), digest_size=16)
    for array in arrays.values():
        digest.update(array.tobytes())
    return digest.hexdigest()


def _encode_delivery_cursor(cursor: int) -> bytes:
    return str(cursor).encode().ljust(_DELIVERY_CURSOR_WIDTH)


def _encode_base64_array(array: np.ndarray) -> list[Any]:
    return [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]


def _decode_base64_array(content: list[Any]) -> np.ndarray:
    dtype, shape, text = content
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
