"""Processor time and peak memory to index a tenth of a manual, all of it, and one changed file.

Each result is saved in the work directory, so an interrupted run resumes. The full index is left
there for retrieval.py.
"""

import argparse
import json
import resource
import shutil
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import run_in_subprocess

import sarl

ADDED_PARAGRAPH = b"</h1><p>This paragraph was added to measure the update of one file.</p>"


def measure_build(corpus: Path, index_directory: Path, encoder: str | None) -> dict:
    """Build or update an index. The time includes starting Python and loading the models."""
    passage_count = len(sarl.build_index(corpus, index_directory, encoder=encoder, update=True))
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"passages": passage_count, "seconds": time.process_time(), "peak_gib": peak_gib}


def copy_pages(manual: Path, pages: list[Path], destination: Path) -> Path:
    for page in pages:
        (target := destination / page.relative_to(manual)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(page, target)
    return destination


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manual", type=Path, help="a directory of HTML pages")
    parser.add_argument("--work", type=Path, required=True, help="for this manual and encoder")
    parser.add_argument("--encoder", help='by default that of `sarl index`; "" for BM25 alone')
    options = parser.parse_args()
    manual, work = options.manual.resolve(), options.work
    pages = sorted(manual.rglob("*.html"), key=lambda page: (page.stat().st_size, page))

    def run_stage(name: str, stage_pages: list[Path], index_name: str) -> dict:
        if not (result_file := work / f"{name}.json").exists():
            corpus = copy_pages(manual, stage_pages, work / name / manual.name)
            if name == "update":
                page = corpus / pages[len(pages) // 2].relative_to(manual)
                page.write_bytes(page.read_bytes().replace(b"</h1>", ADDED_PARAGRAPH, 1))
            else:
                shutil.rmtree(work / index_name, ignore_errors=True)
            result = run_in_subprocess(
                name, measure_build, corpus, work / index_name, options.encoder
            )
            result_file.write_text(json.dumps(result))
            shutil.rmtree(work / name)
        result = json.loads(result_file.read_text())
        print(
            f"{name}: {result['passages']} passages, {result['seconds']:.1f} processor-seconds, "
            f"{result['peak_gib']:.2f} GiB",
            flush=True,
        )
        return result

    full = run_stage("full", pages, "index")
    update = run_stage("update", pages, "index")
    tenth = run_stage("tenth", pages[len(pages) // 2 % 10 :: 10], "tenth-index")
    print(
        f"An update takes {update['seconds'] / full['seconds']:.1%} of a build. "
        f"{full['passages'] / tenth['passages']:.1f} times the passages take "
        f"{full['seconds'] / tenth['seconds']:.1f} times as long."
    )


if __name__ == "__main__":
    main()
