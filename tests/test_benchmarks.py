"""Run every benchmark once, on a tiny model and generated data. No time is asserted."""

import gzip
import json
import pickle
import runpy
import shutil
import sys
import time
from pathlib import Path

import pytest
from tiny import make_model

import sarl
from sarl.cli import main

ROOT = Path(__file__).parents[1]
TEXT_INPUTS = "--model {model} --data {data}"
# Each script's arguments, and text from the last line of its output.
BENCHMARKS = {
    "assessment.py": (f"{TEXT_INPUTS} --steps 1 --group-size 2", "revising"),
    "engine.py": ("--model {model} --matrix-size 64", "forward, backward"),
    "evaluation.py": (f"{TEXT_INPUTS} --counts 2 4", "ended with 4, of which 0 were"),
    "general_path.py": ("--model {large_vocabulary_model} --episodes 2 --turns 2", "difference"),
    "gpu.py": ("--shape tiny --device cpu --episodes 2 --steps 1", "of TRL's time"),
    "index.py": ("--data {data} --queries 5 3000 --bm25s-backends numpy", "3000 passages, bm25s"),
    "long_episodes.py": ("--model {large_vocabulary_model} 2x2x10", "2 episodes of  2 turns"),
    "manuals/index_cost.py": ("{data}/manual --work {data}/cost --encoder=", "An update takes"),
    "manuals/retrieval.py": (
        "{data}/manual {data}/manual.jsonl --work {data}/retrieval --systems bm25",
        "| bm25 | 1 | 1 |",
    ),
    "recall.py": ("--data {data} --encoder=", "| bm25 |"),
    "report.py": ("{run} --episodes 200", "gave a page"),
    "sampling.py": (
        "--model {large_vocabulary_model} --episodes 2 --llama-server= --vllm=",
        "continuous batching",
    ),
    "serve.py": (f"{TEXT_INPUTS} --clients 2 --requests 10 --serial-requests 1", "10 requests"),
    "startup.py": ("--data {data} --repeats 1", "sarl search"),
    "step.py": (f"{TEXT_INPUTS} --group-size 2 --steps 1 --warm-up 0", "memory_ratio"),
    "summarize_run.py": ("{run}", "}"),
}
# They import no torch, so they are quick enough to test the real subprocesses.
SUBPROCESS_BENCHMARKS = {"index.py", "startup.py"}
SCRIPTS_TESTED_ELSEWHERE = {
    "benchmarks/manuals/answers.py",  # test_support.py
    "examples/product_search/run.py",  # test_rewards.py
    "studies/report.py",  # test_study.py
    "studies/run.py",  # test_study.py
}


@pytest.fixture(scope="module")
def inputs(model, run, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    sarl.write_world(world := data / "world")
    (data / "corpus.jsonl.gz").write_bytes(gzip.compress((world / "corpus.jsonl").read_bytes()))
    for name in ("nq-train", "nq-dev", "hotpotqa-train"):
        shutil.copy(world / f"{name.partition('-')[2]}.jsonl", data / f"{name}.jsonl")
    (data / "manual").mkdir()
    (data / "manual" / "ports.html").write_text("<h1>Ports</h1>The daemon listens on 9418.")
    rows = [
        {"question": "daemon", "answers": [a], "source_page": "ports.html"} for a in ("9418", "941")
    ]
    (data / "manual.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # Synthetic episodes use token ids up to 30,000.
    large = make_model(tmp_path_factory.mktemp("model"), vocab_size=30_000)
    return {"model": model, "large_vocabulary_model": large, "data": data, "run": run.path}


def call_in_process(name, function, *arguments):
    function, arguments = pickle.loads(pickle.dumps((function, arguments)))
    return function(*arguments)


def time_command_in_process(*arguments):
    start = time.perf_counter()
    assert not main([str(argument) for argument in arguments])
    return time.perf_counter() - start


@pytest.fixture
def run_benchmark(inputs, monkeypatch, capsys):
    """Return a function that runs a script as `__main__` and returns its standard output."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

    def run_script(name, arguments):
        if name not in SUBPROCESS_BENCHMARKS:  # importing torch again costs more than the script
            monkeypatch.setattr("harness.run_in_subprocess", call_in_process)
            monkeypatch.setattr("harness.time_command", time_command_in_process)
        monkeypatch.setattr(sys, "argv", [name, *(a.format(**inputs) for a in arguments.split())])
        runpy.run_path(str(ROOT / "benchmarks" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_runs_to_its_last_line(run_benchmark, name):
    arguments, expected = BENCHMARKS[name]
    assert expected in run_benchmark(name, arguments).splitlines()[-1]


def test_long_step_gives_both_trainers_the_same_work(run_benchmark):
    flags = "--work hotpotqa --group-size 2 --lora-rank 2 --steps 1 --warm-up 0 --json"
    output = run_benchmark("step.py", f"{TEXT_INPUTS} {flags}")
    result = json.loads(output[output.index('{\n  "speedup"') :])
    unskipped, trl = result["sarl_without_skipping"], result["trl"]
    assert unskipped["episode_tokens"] == pytest.approx(trl["episode_tokens"], rel=0.25)
    assert 0 < unskipped["training_tokens"] <= unskipped["episode_tokens"]
    # TRL reads each context again in each of the 8 turns.
    assert trl["sampling_tokens"] > 3 * unskipped["sampling_tokens"]


def test_every_script_is_run_by_a_test():
    scripts = {
        file.relative_to(ROOT).as_posix()
        for directory in ("benchmarks", "examples", "studies")
        for file in (ROOT / directory).rglob("*.py")
        if "__main__" in file.read_text(encoding="utf-8")
    }
    assert scripts == {f"benchmarks/{name}" for name in BENCHMARKS} | SCRIPTS_TESTED_ELSEWHERE
