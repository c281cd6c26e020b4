"""How often the first 2,000 characters retrieved from a manual hold a gold answer.

Indexes and search results are saved in the work directory, so an interrupted run resumes.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import sarl
from sarl.retrieval.default_models import DEFAULT_ENCODER, DEFAULT_RERANKER
from sarl.retrieval.retriever import Retriever
from sarl.utils.atomic_io import write_file_atomically
from sarl.utils.progress import create_progress_bar

CONTEXT_CHARACTERS = 2000
TOP_K = 20
SYSTEMS = ("bm25", "bm25-reranked", "dense", "hybrid", "default", "llamaindex")


def find_answer_pages(passages: list[sarl.Passage], answers: list[str]) -> list[str]:
    """Return the `url` of each passage that has an answer within the context's limit.

    Titles use up characters. An answer must be whole words, and case is ignored.
    """
    pattern = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, answers))})(?!\w)", re.IGNORECASE)
    urls, remaining = [], CONTEXT_CHARACTERS
    for passage in passages:
        text = " ".join(passage.titled_text.split())[:remaining]
        remaining -= len(text)
        if pattern.search(text.replace("`", "")):
            urls.append(passage.url)
    return urls


def open_system(name: str, options: argparse.Namespace) -> Retriever:
    manual, work = options.manual, options.work
    if name == "llamaindex":
        sys.path.append(str(options.llama_index_directory))
        from baselines.llama_index_pipeline import LlamaIndexRetriever

        return LlamaIndexRetriever(manual, options.encoder, work / name)
    if name.startswith("bm25"):
        reranker = options.reranker if name == "bm25-reranked" else ""
        return sarl.build_index(manual, work / "bm25", encoder="", reranker=reranker, update=True)
    models = {"encoder": options.encoder, "reranker": options.reranker}
    index = sarl.build_index(manual, work / "index", **models, update=True)
    return index if name == "default" else sarl.open_index(index, name)


def get_results(file: Path, open_retriever: Callable[[], Retriever], rows: list[dict]) -> list:
    """Return the passages for each question, from `file` if an earlier run wrote it."""
    if not file.exists():
        retriever = open_retriever()
        progress = create_progress_bar(file.stem, "questions", len(rows), rows)
        results = [[*map(asdict, retriever.search(row["question"], TOP_K))] for row in progress]
        with write_file_atomically(file) as staged_file:
            staged_file.write_text(json.dumps(results))
    return [[sarl.Passage(**hit) for hit in hits] for hits in json.loads(file.read_text())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manual", type=Path, help="a directory of HTML pages")
    parser.add_argument("questions", type=Path, help="such as benchmarks/manuals/git.jsonl")
    parser.add_argument("--work", type=Path, required=True, help="for this manual and encoder")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--reranker", default=DEFAULT_RERANKER)
    parser.add_argument("--llama-index-directory", type=Path, help="from `pip install --target`")
    options = parser.parse_args()
    if "llamaindex" in options.systems and not options.llama_index_directory:
        parser.error("the system llamaindex needs --llama-index-directory")
    rows = [*map(json.loads, options.questions.read_text(encoding="utf-8").splitlines())]
    rows = [row for row in rows if row["answers"]]
    print(
        f"Of {len(rows)} questions: an answer, one from the labelled page, one in the top passage"
    )
    for name in options.systems:
        results_file = options.work / f"{name}-results.json"
        results = get_results(results_file, partial(open_system, name, options), rows)
        hit_count = source_hit_count = top_hit_count = 0
        for row, passages in zip(rows, results, strict=True):
            urls = find_answer_pages(passages, row["answers"])
            hit_count += bool(urls)
            source_hit_count += any(url.endswith(f"/{row['source_page']}") for url in urls)
            top_hit_count += bool(find_answer_pages(passages[:1], row["answers"]))
        print(f"| {name} | {hit_count} | {source_hit_count} | {top_hit_count} |", flush=True)


if __name__ == "__main__":
    main()
