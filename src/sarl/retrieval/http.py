"""The client of a retrieval server with Search-R1's protocol."""

import json
import re
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from sarl.data.corpora import PASSAGE_SCHEMA, parse_passage
from sarl.data.readers.rows import Row
from sarl.data.types import Passage
from sarl.retrieval.retriever import validate_query
from sarl.utils.errors import RemoteCallError, SarlError

MAX_RESPONSE_BYTES = 64 * 2**20
# The rerank server's default number of passages to rerank.
MIN_RERANK_CANDIDATES = 10


class RemoteIndex:
    def __init__(self, url: str, timeout: float) -> None:
        import httpx2

        parts = urlsplit(url)
        if parts.username or parts.password or parts.query:
            raise SarlError("an index URL is stored in runs, so it must have no password or query")
        self.url = self.fingerprint = f"{url.rstrip('/').removesuffix('/retrieve')}/retrieve"
        self._client = httpx2.Client(timeout=timeout)

    def search(self, query: str, top_k: int = 3) -> list[Passage]:
        validate_query(query, top_k)
        request = {
            "queries": [query],
            "topk": top_k,
            # Search-R1's rerank server reads these two instead of "topk".
            "topk_retrieval": max(top_k, MIN_RERANK_CANDIDATES),
            "topk_rerank": top_k,
            # Its plain server fails unless it is asked for scores.
            "return_scores": True,
        }
        body = self._post_json(request)
        try:
            [hits] = json.loads(body)["result"]
            return [self._parse_hit(rank, hit) for rank, hit in enumerate(hits[:top_k], 1)]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise RemoteCallError(f"{self.url} did not reply in Search-R1's protocol") from None

    def _post_json(self, request: dict[str, Any]) -> bytearray:
        import httpx2

        body, headers = bytearray(), {"content-type": "application/json"}
        try:
            content = json.dumps(request)
            with self._client.stream(
                "POST", self.url, content=content, headers=headers
            ) as response:
                if not response.is_success:
                    raise RemoteCallError(f"{self.url} replied with status {response.status_code}")
                for block in response.iter_bytes():
                    body += block
                    if len(body) > MAX_RESPONSE_BYTES:
                        raise RemoteCallError(f"{self.url} sent over {MAX_RESPONSE_BYTES >> 20} MB")
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise RemoteCallError(f"{self.url} gave no reply ({type(error).__name__})") from None
        return body

    def _parse_hit(self, rank: int, hit: dict[str, Any]) -> Passage:
        document = hit.get("document", hit)
        if isinstance(document, str):
            document = {"contents": _restore_title(document)}
        row = Row(self.url, "result", rank, document, PASSAGE_SCHEMA)
        score, anchor = float(hit.get("score") or 0), str(document.get("anchor") or "")
        return replace(parse_passage(row), score=score, anchor=anchor)


def _restore_title(contents: str) -> str:
    """Return the corpus's `contents` for a document from Search-R1's rerank server.

    That server quotes a quoted title again, and breaks the line at the title's first ")".
    """
    if not (match := re.fullmatch(r'""([^\n]*)"\n(.*)', contents, re.DOTALL)):
        return contents
    title, text = match.groups()
    if title.endswith('"'):
        return f'"{title}\n{text}'
    title_end, separator, text = text.partition('") ')
    space = " " if title_end[:1].isalnum() else ""
    return f'"{title}){space}{title_end}"\n{text}' if separator else contents
