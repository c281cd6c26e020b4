"""Follow an index directory from a long-running process, across updates and rebuilds."""

import threading
from typing import cast

from sarl.config.settings import RetrieverKind
from sarl.retrieval.directory import IndexDirectory
from sarl.retrieval.factory import open_index_directory
from sarl.retrieval.local_index import LocalIndex
from sarl.retrieval.retriever import Retriever
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger


class IndexFollower[T: Retriever]:
    """Gives the latest version of a local index. Any other retriever is returned as it is."""

    def __init__(self, retriever: T) -> None:
        self._current, self._lock, self._last_error = retriever, threading.Lock(), ""

    def get_current(self) -> T:
        """Return the latest published version, which never changes and stays searchable.

        This reads the manifest, and blocks while it opens a new version. Concurrent callers get
        the previous version meanwhile. So does every caller if the new one cannot be opened.
        """
        if self._lock.acquire(blocking=False):
            try:
                self._open_latest()
            finally:
                self._lock.release()
        return self._current

    def _open_latest(self) -> None:
        if not isinstance(index := self._current, LocalIndex):
            return
        try:
            if IndexDirectory(index.path).data_directory != index.directory.data_directory:
                kind = "auto" if index.kind == index.directory.default_kind else index.kind
                latest = open_index_directory(index.path, cast(RetrieverKind, kind))
                self._current = cast(T, latest)
                logger.info(f"Reloaded {latest.path}: {len(latest)} passages")
            self._last_error = ""
        except (SarlError, OSError) as error:
            if str(error) != self._last_error:
                logger.warning(f"still using the previous version of {index.path}: {error}")
            self._last_error = str(error)
