"""What the last release stored still opens, and the examples in its docs still run."""

import asyncio
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import openai
import pytest
import release_docs
import release_writer
import torch
import uvicorn
from chat_server import chat_server
from release_writer import QUERY, QUESTION, QUESTION_COUNT, SAVED_EPISODE_COUNT, STEP_COUNT
from safetensors.torch import load_file
from tiny import COLOURS, TINY_SETTINGS

import sarl
from sarl.cli import COMMANDS, create_app, main

RELEASE_COMMIT = "2c738e8"
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def release_source(tmp_path_factory):
    git = ["git", "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", RELEASE_COMMIT], capture_output=True).returncode:
        pytest.skip(f"the git history with commit {RELEASE_COMMIT} is absent")
    command = [*git, "archive", RELEASE_COMMIT, "src", "docs", "README.md"]
    archive = subprocess.run(command, capture_output=True, check=True).stdout
    directory = tmp_path_factory.mktemp("release-source")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def stored(release_source, model, task, tmp_path_factory):
    """The directory of artifacts that the release wrote. Tests copy what they change."""
    directory = tmp_path_factory.mktemp("release-artifacts")
    shutil.copy(task.corpus, directory / "corpus.jsonl")
    shutil.copy(task.questions, directory / "train.jsonl")
    # The release scaled the advantages of credit="split" wrongly, so its updates are no reference.
    settings = json.dumps(TINY_SETTINGS | {"model": model, "credit": "episode"})
    environment = os.environ | {"PYTHONPATH": str(release_source / "src")}
    command = [sys.executable, release_writer.__file__, settings]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    return directory


@pytest.fixture(scope="module")
def expected(stored, release_source):
    """The results that the release computed."""
    values = json.loads((stored / "expected.json").read_text())
    assert Path(values["package"]).is_relative_to(release_source)
    return values


def read_rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def load_weights(directory):
    [file] = directory.glob("*model.safetensors")
    return load_file(file)


def get_turns(agent):
    return [[turn.action, turn.text] for turn in agent.ask(QUESTION).turns]


def test_stored_index_returns_the_same_passages(stored, expected):
    passages = sarl.open_index(stored / "index").search(QUERY, 3)
    assert passages == [sarl.Passage(**fields) for fields in expected["passages"]]
    assert passages[0].title == "Box 7"


@pytest.mark.parametrize("name", ["full", "lora"])
def test_stored_run_and_export_give_the_same_answer(stored, expected, name):
    assert get_turns(sarl.Agent.load(stored / name)) == expected[name]
    exported = sarl.Agent.load(stored / f"{name}-export", stored / "index", precision="fp32")
    assert get_turns(exported) == expected[name]


@pytest.mark.parametrize("name", ["full", "lora"])
def test_stored_run_resumes_to_the_same_weights(stored, tmp_path, name):
    run = shutil.copytree(stored / name, tmp_path / name)
    sarl.resume(run, steps=STEP_COUNT + 1)
    *old_metrics, new_metrics = read_rows(run / "metrics.jsonl")
    assert old_metrics == read_rows(stored / name / "metrics.jsonl")
    assert new_metrics["step"] == STEP_COUNT + 1
    assert new_metrics["grad_norm"] > 0
    actual, reference = (
        load_weights(next(directory.glob("checkpoints/**/*model.safetensors")).parent)
        for directory in (run, stored / f"{name}-resumed")
    )
    # An update changes a weight by about the learning rate, 1e-3.
    torch.testing.assert_close(actual, reference, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_stored_run_exports_the_same_weights_and_prompt(stored, tmp_path, name):
    actual, reference = sarl.export(stored / name, tmp_path / "export"), stored / f"{name}-export"
    torch.testing.assert_close(load_weights(actual), load_weights(reference))
    prompts = [
        json.loads((path / "agent.json").read_text())["prompt"] for path in (actual, reference)
    ]
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize(
    ("name", "saved_count"), [("finished", QUESTION_COUNT), ("unfinished", SAVED_EPISODE_COUNT)]
)
def test_stored_evaluation_resumes_without_repeating_episodes(
    stored, expected, tmp_path, name, saved_count
):
    directory = shutil.copytree(stored / name, tmp_path / name)
    result = sarl.evaluate(stored / "full", stored / "test.jsonl", out=directory)
    rows = read_rows(directory / "episodes.jsonl")
    reference_rows = read_rows(stored / "finished" / "episodes.jsonl")
    assert len(rows) == result["n"] == QUESTION_COUNT
    for row, reference in zip(rows[:saved_count], reference_rows, strict=False):
        assert (row["key"], row["seconds"]) == (reference["key"], reference["seconds"])
    assert {row["key"]: row["answer"] for row in rows} == {
        row["key"]: row["answer"] for row in reference_rows
    }
    for key in ("em", "searches", "recall", "tokens"):
        assert result[key] == pytest.approx(expected["result"][key])
    assert 0 < result["squad_f1"] == pytest.approx(expected["result"]["f1"])


def test_stored_evaluation_of_a_plain_model_resumes_with_its_own_defaults(stored, model, tmp_path):
    directory = shutil.copytree(stored / "plain", tmp_path / "plain")
    log = directory / "episodes.jsonl"
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    arguments = model, stored / "test.jsonl", stored / "index"
    result = sarl.evaluate(*arguments, out=directory, **release_writer.PLAIN_MODEL_OPTIONS)
    stored_settings = json.loads((directory / "evaluation.json").read_text())["settings"]
    for key in ("answer_tokens", "query_tokens", "passage_tokens"):
        assert result["settings"][key] == stored_settings[key]
    assert len(read_rows(log)) == result["n"] == 2
    with pytest.raises(sarl.SarlError, match=r"settings\.format differs"):
        sarl.evaluate(
            *arguments, out=directory, format="tools", **release_writer.PLAIN_MODEL_OPTIONS
        )


def test_stored_run_of_the_default_method_evaluates_and_resumes(stored, tmp_path):
    """Its rewards were corrected after the release, so the new step has no reference."""
    evaluation = shutil.copytree(stored / "default-evaluation", tmp_path / "evaluation")
    sarl.evaluate(stored / "default", stored / "train.jsonl", out=evaluation, limit=QUESTION_COUNT)
    assert len(read_rows(evaluation / "episodes.jsonl")) == QUESTION_COUNT
    run = sarl.resume(shutil.copytree(stored / "default", tmp_path / "run"), steps=STEP_COUNT + 1)
    assert [row["step"] for row in read_rows(run.path / "metrics.jsonl")] == [1, 2, 3]
    stored_settings = json.loads((stored / "default" / "run.json").read_text())["settings"]
    settings = run.settings.model_dump(mode="json", include=set(stored_settings))
    assert settings == stored_settings | {"steps": STEP_COUNT + 1}


def test_stored_evaluation_compares_with_a_new_one(stored, expected, tmp_path):
    sarl.evaluate(stored / "lora", stored / "test.jsonl", out=tmp_path / "new")
    comparison = sarl.compare(stored / "finished", tmp_path / "new", metric="squad_f1")
    assert comparison["n"] == QUESTION_COUNT
    stored_system, _ = comparison["systems"].values()
    actual = stored_system["columns"]["test"]
    reference = expected["comparison"]["systems"]["sarl"]["columns"]["test"]
    assert actual["value"] == pytest.approx(reference["value"])


def test_report_includes_stored_runs_and_evaluation(stored, tmp_path):
    sources = [stored / name for name in ("full", "lora", "finished")]
    page = sarl.write_report(*sources, out=tmp_path / "report.html").read_text()
    assert re.search(r"Which colour is box \d+\?", page)
    for source in sources:
        assert f">{source.name}<" in page


# The examples of the release's docs.

PAGES_WITH_COMMANDS = [
    *("README.md", "data.md", "evaluation.md", "methods.md", "results.md", "rewards.md"),
    *("runs.md", "scaling.md", "search.md", "settings.md", "shipping.md"),
]
# These need vLLM, a Ray cluster or the Hugging Face Hub, so their command lines are only parsed.
PARSE_ONLY_ARGUMENTS = {"--vllm", "--workers", "--encoder", "mix.toml"}
EPISODE_LIMITS = {
    **{"max_turns": 2, "cache_gb": 0.02, "device": "cpu", "precision": "fp32", "turn_tokens": 60},
    **{f"{name}_tokens": 2 for name in ("think", "query", "answer", "note", "analysis")},
    "constraint_tokens": 2,
}
TRAINING_LIMITS = {"steps": 1, "questions_per_step": 2, "group_size": 2, "validation_size": 1}


@pytest.fixture(scope="module")
def pages(release_source):
    return release_docs.read_pages(release_source)


@pytest.fixture
def create_workspace(stored, pages, tmp_path_factory, monkeypatch):
    """Return a function that changes to a new directory with the files that the docs name."""

    def create():
        monkeypatch.chdir(tmp_path_factory.mktemp("workspace"))
        for source, target in (("index", "index"), ("full", "run"), ("finished", "evaluation")):
            shutil.copytree(stored / source, target)
        Path("docs").mkdir()
        for row in read_rows(stored / "corpus.jsonl"):
            Path(f"docs/{row['id']}.md").write_text(f"# {row['title']}\n\n{row['text']}\n")
        for name in ("corpus.jsonl", "train.jsonl"):
            shutil.copy(stored / name, name)
        for split in ("train", "dev"):
            Path(f"hotpot_{split}.json").write_text(json.dumps(build_hotpot_rows(split)))
        Path("DATA").mkdir()
        questions = (stored / "train.jsonl").read_text().splitlines(keepends=True)
        for name in ("nq", "hotpotqa", "dev", "DATA/nq-train"):
            Path(f"{name}.jsonl").write_text("".join(questions[:6]))
        for name in ("nq", "hotpotqa", "2wiki", "musique"):
            Path(f"DATA/{name}-dev.jsonl").write_text(questions[-1])
        [demonstration] = release_docs.list_code_blocks(pages["methods.md"], "json")
        Path("demonstrations.jsonl").write_text(demonstration)
        for page in pages.values():
            for name, text in release_docs.list_example_files(page).items():
                Path(name).write_text(text)
        monkeypatch.syspath_prepend(Path.cwd())

    yield create
    for module_name in ("thrifty", "shop"):
        sys.modules.pop(module_name, None)


def build_hotpot_rows(split):
    return [
        {
            "_id": f"{split}{index}",
            "question": f"Which colour is {split} box {index}?",
            "answer": colour,
            "context": [[f"{split} box {index}", [f"It is {colour}."]]],
            "supporting_facts": [[f"{split} box {index}", 0]],
        }
        for index, colour in enumerate(COLOURS)
    ]


def reply_as_model(messages):
    """Act as the question generator of `sarl questions`, or else as a policy that answers."""
    instructions, text = messages[0]["content"], messages[-1]["content"]
    if instructions.startswith("Copy"):
        return next(colour for colour in COLOURS if colour in text)
    if "with the given answer" in instructions:
        return f"Which colour is box {re.search(r'Box (\d+)', text)[1]}?"
    return "<answer> red </answer>"


def to_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def complete_command(arguments, model, endpoint_url):
    """Replace the placeholders in `arguments`, add what a fragment omits, and reduce the limits."""
    placeholders = {
        **{"RUN": "run", "RUN...": "run", "INDEX": "index", "DIR": "output", "MODEL": model},
        **{"A": "evaluation", "B": "evaluation-copy", "[EVALUATION...]": "evaluation"},
        "SOURCE": "demonstrations.jsonl",
        "DATA/corpus.jsonl.gz": "corpus.jsonl",
        "http://localhost:8080/v1": endpoint_url,
    }
    arguments = [
        model if argument.startswith("HuggingFaceTB/") else placeholders.get(argument, argument)
        for argument in arguments
        if argument != "..."
    ]
    defaults, limits = {}, {}
    match arguments:
        case ["train", "--resume", *_]:
            limits = {"steps": STEP_COUNT + 1}
        case ["train", *_]:
            defaults = {"questions": "train.jsonl", "index": "index", "out": "run", "model": model}
            limits = EPISODE_LIMITS | TRAINING_LIMITS
        case ["warmup", *_]:
            defaults, limits = {"model": model}, EPISODE_LIMITS | {"steps": 1, "turn_tokens": 99}
        case ["eval", *_]:
            defaults, limits = {"questions": "dev.jsonl"}, EPISODE_LIMITS | {"limit": 4}
        case ["ask", _]:
            arguments.append(QUESTION)
        case ["questions", *_]:  # a random model generates no valid question
            defaults = {"model": "any", "endpoint": endpoint_url}
        case ["serve" | "serve-index", *_]:
            limits = {"port": 0}
    missing = {name: value for name, value in defaults.items() if f"--{name}" not in arguments}
    return [*arguments, *to_flags(missing | limits)]


def remove_outputs(options):
    """The workspace has inputs, such as `index`, that other examples create."""
    if output := options.get("out"):
        shutil.rmtree(output, ignore_errors=True)
        if output.endswith(".jsonl"):
            for path in Path().glob(f"{Path(output).stem}*.jsonl"):
                path.unlink()


@pytest.fixture
def server_clients(monkeypatch):
    """A server that starts calls each function in this list with its URL, and then exits."""
    clients, start_server = [], uvicorn.Server.startup

    async def start_and_exit(server, *arguments, **options):
        await start_server(server, *arguments, **options)
        port = server.servers[0].sockets[0].getsockname()[1]
        try:
            for client in clients:
                await asyncio.to_thread(client, f"http://127.0.0.1:{port}")
        finally:
            server.should_exit = True

    monkeypatch.setattr(uvicorn.Server, "startup", start_and_exit)
    return clients


def test_every_page_with_commands_is_tested(pages):
    found = [name for name, page in pages.items() if release_docs.list_command_sequences(page)]
    assert sorted(found) == PAGES_WITH_COMMANDS


@pytest.mark.usefixtures("server_clients")
@pytest.mark.parametrize("page_name", PAGES_WITH_COMMANDS)
def test_documented_commands_run(pages, page_name, create_workspace, model, capsys):
    with chat_server(reply_as_model) as server:
        for commands in release_docs.list_command_sequences(pages[page_name]):
            create_workspace()
            shutil.copytree("evaluation", "evaluation-copy")
            for documented in commands:
                arguments = complete_command(documented, model, server.url)
                options = create_app(arguments).parse_args(arguments)[1].kwargs
                # torchrun's line is the same command in each process.
                if PARSE_ONLY_ARGUMENTS.isdisjoint(arguments):
                    remove_outputs(options)
                    assert main(arguments) == 0, (documented, capsys.readouterr().err)
                    if "out" in options and not options.get("dry_run"):
                        assert Path(options["out"]).exists()


def test_documented_flags_exist(pages):
    known_flags = {
        flag
        for name in COMMANDS
        for argument in create_app([name])[name].assemble_argument_collection()
        for flag in argument.names
    }
    documented_flags = {
        flag
        for name, page in pages.items()
        if name != "performance.md"  # its flags belong to the benchmark scripts
        for code in release_docs.list_inline_code(page)
        if code.startswith("--")
        for flag in re.findall(r"--[a-z-]+", code)
    }
    for name in re.findall(r"^\| `(\w+)` \|", pages["settings.md"], re.MULTILINE):
        if not name.endswith("examples"):
            documented_flags.add(f"--{name.replace('_', '-')}")
    assert documented_flags - known_flags == {"--enable-lora"}  # a flag of vLLM


def test_documented_python_names_exist(pages):
    names = {name for page in pages.values() for name in re.findall(r"(?<![/\w])sarl\.(\w+)", page)}
    assert {"Agent", "Rollout", "dry_run"} <= names
    assert [name for name in names if not hasattr(sarl, name)] == []


def test_readme_python_example_runs(pages, create_workspace, model, capsys):
    create_workspace()
    for name in ("index", "run"):
        shutil.rmtree(name)
    [code] = release_docs.list_code_blocks(pages["README.md"], "python")
    limits = EPISODE_LIMITS | TRAINING_LIMITS | {"model": model}
    exec(code.replace("minutes=30", "minutes=30, **limits"), {"limits": limits})
    assert 0 <= float(capsys.readouterr().out.splitlines()[0]) <= 1
    assert sarl.dual_reward([False, True]) == pytest.approx(1.3)


def test_openai_client_example_runs(pages, create_workspace, server_clients):
    create_workspace()
    [code] = release_docs.list_code_blocks(pages["shipping.md"], "python")
    variables = {"openai": openai}
    server_clients.append(lambda url: exec(code.replace("http://127.0.0.1:8080", url), variables))
    assert main(["serve", "run", "--port", "0"]) == 0
    episode = sarl.Agent.load("run").ask("...")
    assert variables["reply"].choices[0].message.content == episode.answer
    queries = [query for turn in episode.turns for query in turn.queries]
    assert [search["query"] for search in variables["reply"].searches] == queries
