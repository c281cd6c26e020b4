"""Cited answers and abstention on a manual: the preset `support`, beside plain RAG.

Everything is saved in the work directory, so the same command resumes an interrupted run.
"""

import sys
import time
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parents[1]))
from baselines.plain_rag import PlainRag
from harness import create_parser

import sarl
from sarl.data.logs import read_log, write_jsonl
from sarl.data.questions import read_questions
from sarl.evaluation.directory import Evaluation
from sarl.evaluation.grounding import GROUNDING_METRICS

SYSTEMS = {
    "untrained": {},
    "trained": {},
    "written": {"quote_answers": False},
    "plain-rag": {"method": PlainRag},
}


def train_model(options, directory: Path) -> Path:
    """Train on generated questions. The benchmark's own questions are never trained on."""
    questions = options.training_questions or directory / "questions.jsonl"
    if not questions.exists():
        sarl.write_questions(options.index, questions, count=options.count, model=options.model)
    if (run := directory / "run").exists():
        return sarl.resume(run, steps=options.steps).path
    settings = {"preset": "support", "model": options.model, "steps": options.steps}
    return sarl.train(questions, options.index, run, **settings).path


def measure_latency(model: str | Path, options, settings: dict, path: Path) -> float:
    """Return the median seconds of questions that are asked one at a time, with a cold KV cache."""
    questions = read_questions(options.questions, keep_unanswerable=True)
    count = min(options.latency_questions, len(questions))
    if pending := range(len(read_log(path)), count):
        agent = sarl.Agent.load(model, options.index, **settings)
        agent.retriever.search("warm up", 1)  # loads the encoder and the reranker
        for number in pending:
            start = time.perf_counter()
            agent.ask(questions[number * len(questions) // count].question)
            write_jsonl(path, [{"seconds": time.perf_counter() - start}], mode="a")
    return median(row["seconds"] for row in read_log(path))


def measure_system(name: str, options) -> list[str]:
    """Return the system's row of the table."""
    directory = options.work / options.questions.stem / Path(options.model).name / name
    directory.mkdir(parents=True, exist_ok=True)
    model, settings = options.model, {"preset": "support", **SYSTEMS[name]}
    if name == "trained":
        model, settings = train_model(options, directory), {}
    out = directory / "evaluation"
    result = sarl.evaluate(model, options.questions, options.index, out=out, **settings)
    answers = [row["answer"] for row in Evaluation(out).records() if not row["abstained"]]
    cells = [
        "-"
        if result[key] is None
        else "{:.2f} [{:.2f}, {:.2f}]".format(result[key], *result["intervals"][key])
        for key in GROUNDING_METRICS
    ]
    cells.append(f"{fmean(len(answer.split()) for answer in answers or ['']):.0f}")
    cells.append(f"{result['tokens']:.0f}")
    if not options.latency_questions:
        return [name, *cells, "-"]
    latency = measure_latency(model, options, settings, directory / "seconds.jsonl")
    return [name, *cells, f"{latency:.1f}"]


def main() -> None:
    parser = create_parser(__doc__)
    parser.set_defaults(model="ibm-granite/granite-4.0-350m")
    parser.add_argument("questions", type=Path, help="such as benchmarks/manuals/git.jsonl")
    parser.add_argument("--index", required=True, help="the manual's index")
    parser.add_argument("--work", type=Path, required=True, help="the work directory")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--count", type=int, default=400, help="questions to generate")
    parser.add_argument("--training-questions", type=Path, help="instead of generated ones")
    parser.add_argument("--steps", type=int, default=30, help="training steps")
    parser.add_argument("--latency-questions", type=int, default=8, help="0 skips the timing")
    options = parser.parse_args()
    header = [options.model, *GROUNDING_METRICS, "words", "tokens", "seconds an answer"]
    print(f"| {' | '.join(header)} |\n{'| --- ' * len(header)}|", flush=True)
    for name in options.systems:
        print(f"| {' | '.join(measure_system(name, options))} |", flush=True)


if __name__ == "__main__":
    main()
