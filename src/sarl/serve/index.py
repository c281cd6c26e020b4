"""An index over HTTP: Search-R1's /retrieve and ASearcher's /access."""

from typing import Annotated, Any

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from sarl.data.types import Passage
from sarl.retrieval.follower import IndexFollower
from sarl.retrieval.local_index import LocalIndex
from sarl.retrieval.retriever import MAX_QUERY_CHARACTERS
from sarl.serve.errors import ApiError
from sarl.serve.hosting import create_app, read_body
from sarl.serve.monitoring import Monitor
from sarl.utils.errors import SarlError

MAX_RESULTS, MAX_URLS = 100_000, 100
DEFAULT_TOP_K = 3


class RetrieveRequest(BaseModel):
    queries: list[Annotated[str, Field(max_length=MAX_QUERY_CHARACTERS)]] = Field(fail_fast=True)
    topk: int | None = Field(None, ge=0)
    return_scores: bool = False


class AccessRequest(BaseModel):
    urls: list[str] = Field(max_length=MAX_URLS, fail_fast=True)


def create_index_app(initial_index: LocalIndex) -> FastAPI:
    """Return the app that serves the index's latest version, with no API key: for loopback only."""
    app, follower = create_app(Monitor()), IndexFollower(initial_index)

    def search_queries(body: RetrieveRequest) -> list[list[dict[str, Any]]]:
        top_k = body.topk or DEFAULT_TOP_K
        if len(body.queries) * top_k > MAX_RESULTS:
            raise ApiError(400, f"queries times topk is over the limit of {MAX_RESULTS}")
        index = follower.get_current()
        return [
            [_format_result(passage, body.return_scores) for passage in index.search(query, top_k)]
            for query in body.queries
        ]

    def read_pages(urls: list[str]) -> list[dict[str, str] | None]:
        index = follower.get_current()
        return [_format_page(url, index.page(url)) for url in urls]

    @app.post("/retrieve")
    async def retrieve_passages(request: Request) -> JSONResponse:
        body = await read_body(request, RetrieveRequest)
        return JSONResponse({"result": await run_in_threadpool(search_queries, body)})

    @app.post("/access")
    async def access_pages(request: Request) -> JSONResponse:
        urls = (await read_body(request, AccessRequest)).urls
        try:
            pages = await run_in_threadpool(read_pages, urls)
        except SarlError as error:
            raise ApiError(400, str(error), "urls") from None
        return JSONResponse({"result": pages})

    return app


def _format_page(url: str, passages: list[Passage]) -> dict[str, str] | None:
    text = "\n".join(passage.text for passage in passages)
    return {"url": url, "contents": f"{passages[0].title}\n{text}"} if passages else None


def _format_result(passage: Passage, with_score: bool) -> dict[str, Any]:
    title = " ".join(passage.title.split())
    document = {"id": passage.id, "contents": f'"{title}"\n{passage.text}', "url": passage.page}
    if passage.anchor:
        document["anchor"] = passage.anchor
    return {"document": document, "score": passage.score} if with_score else document
