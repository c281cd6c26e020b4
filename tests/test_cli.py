import inspect
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import TINY_SETTINGS

import sarl
from sarl.cli import COMMANDS, main
from sarl.cli.output import print_table
from sarl.config.resolution import PRESETS, resolve_settings
from sarl.config.settings import Settings
from sarl.methods import METHODS, configure

ROOT = Path(__file__).parents[1]
CUSTOM_METHOD = """
import sarl
from sarl.config.settings import MethodSettings

class CustomSettings(MethodSettings):
    search_cost: float = 0.25
    strict: bool = True

class Custom(sarl.Method):
    settings_class = CustomSettings

    async def infer(self, rollout):
        print("Received", self.settings.search_cost, self.settings.strict, rollout.episode.question)
        await super().infer(rollout)
"""


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Run a command line in `tmp_path`. Return stdout, or stderr if `exit_code` is not 0."""
    monkeypatch.chdir(tmp_path)

    def run_command_line(line, exit_code=0):
        capsys.readouterr()
        assert main(shlex.split(line)) == exit_code
        captured = capsys.readouterr()
        return captured.err if exit_code else captured.out

    return run_command_line


@pytest.fixture
def record_api_call(run_cli, monkeypatch):
    """Return the arguments that a command line passes to the function `sarl.NAME`."""

    def record(name, line):
        calls = []

        def interrupt(*arguments, **options):
            calls.append((arguments, options))
            raise KeyboardInterrupt

        owner, attribute = (sarl.Agent, "load") if name == "Agent.load" else (sarl, name)
        monkeypatch.setattr(owner, attribute, interrupt)
        run_cli(line, exit_code=130)
        [call] = calls
        return call

    return record


def parse_help(output):
    """Return each flag's description, by the flag's name."""
    entries = re.findall(r"^  (--[\w-]+)(.*(?:\n {30}.*)*)", output, re.MULTILINE)
    return {flag: " ".join(description.split()) for flag, description in entries}


def test_search_finds_a_page_of_an_indexed_world(run_cli):
    run_cli("world --out w --seed 1")
    assert "800 passages" in run_cli("index w/corpus.jsonl --out ix")
    page = json.loads(Path("w/corpus.jsonl").read_text().splitlines()[0])
    first, second = json.loads(run_cli(f"search ix 'mentor {page['title']}' --top-k 2 --json"))
    assert first == page | {"score": first["score"]}
    assert first["score"] > second["score"]
    assert page["text"] in run_cli(f"search ix {page['title']}")


def test_search_removes_control_characters_from_passages(run_cli):
    Path("c.jsonl").write_text('{"id": 1, "text": "bell \\u001b[2J ring"}')
    run_cli("index c.jsonl --out ix")
    assert "bell  [2J ring" in run_cli("search ix bell")


def test_eval_reports_scores_and_configuration(run_cli, run, task):
    line = f"eval {run.path} --questions {task.questions} --limit 7"
    result = json.loads(run_cli(f"{line} --json --top-k 2 --out e"))
    episodes = [json.loads(row) for row in Path("e/episodes.jsonl").read_text().splitlines()]
    assert result["n"] == len(episodes) == 7
    for name in ("em", "f1", "searches", "recall"):
        assert result[name] == pytest.approx(sum(episode[name] for episode in episodes) / 7)
    assert result["model"] == str(run.model)
    assert result["corpus"] == run.inputs.fingerprints["index"]
    assert result["settings"]["top_k"] == 2
    assert result["settings"]["instructions"] == TINY_SETTINGS["instructions"]
    header, row, *_ = run_cli(line).splitlines()
    assert header.split() == ["n", "EM", "F1", "SQuAD-EM", "SQuAD-F1", "cover-EM"]
    assert row.split()[:2] == ["questions", "7"]
    [saved] = Path("evals").iterdir()
    assert "minus e" in run_cli(f"compare e {saved}")


def test_ask_shows_each_turn(run_cli, run):
    turns = json.loads(run_cli(f"ask {run.path} 'Which colour is box 3?' --json"))["turns"]
    output = run_cli(f"ask {run.path} 'Which colour is box 3?'").split("\n")
    assert turns[0]["action"] == "search"
    for line, turn in zip((line for line in output if line[:1].isupper()), turns, strict=False):
        assert line.startswith(f"{turn['action'].title()}: ")


def test_demo_prints_scores_and_a_working_ask_command(run_cli, model):
    output = run_cli(f"demo --model {model} --steps 1 --limit 12 --validation-size 4 --max-turns 2")
    assert [line.split()[:3] for line in output.splitlines()[1:3]] == [
        ["all,", "before", "12"],
        ["all,", "after", "12"],
    ]
    assert "Search: " in run_cli(output.rpartition("Try it: sarl ")[2])


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("--questions nowhere.jsonl", "nowhere.jsonl: no such file"),
        ("--questions bad.jsonl", 'bad.jsonl, line 1: "answers" is missing'),
        ("--index used", "used: no index here"),
        ("--model used", "is not a model"),
        ("--model ./no/such/directory", "unknown model './no/such/directory'"),
        ("--method ppo", "unknown method 'ppo'"),
        ("--method sarl-plus --mode free", "for free mode, add --method sarl"),
        ("--preset tpu", "unknown preset 'tpu'"),
        ("--out used", "used is already in use"),
        ("--config typo.toml", "typo.toml: unknown setting 'lerning_rate'; did you mean"),
        ("--config range.toml", "range.toml: group_size = 1: Input should be greater"),
        ("--config bad.jsonl", "bad.jsonl: not valid TOML"),
        ("--step 3", "Did you mean --steps?"),
        ("--steps many", "steps = 'many'"),
        ("--learning-rate nan", "finite"),
        ("--cache-gb 0.0001", "cannot hold one episode"),
        ("--max-context 20", "max_context"),
        ("--device cuda:99", "not available"),
    ],
)
def test_bad_input_prints_one_error_line_and_writes_nothing(
    run_cli, model, task, flags, expected_error
):
    Path("used").mkdir()
    files = {
        "used/notes": "existing",
        "bad.jsonl": '{"question": "Why?"}',
        "typo.toml": "lerning_rate = 1",
        "range.toml": "group_size = 1",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    valid_flags = f"--questions {task.questions} --index {task.index} --model {model} --out run"
    [line] = run_cli(f"train {valid_flags} {flags}", exit_code=1).splitlines()
    assert expected_error in line
    assert {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()} == files
    assert not Path("run").exists()


def test_commands_refuse_an_existing_output(run_cli, task, run):
    Path("existing").write_text("existing")
    evaluation = f"eval {run.path} --questions {task.questions}"
    for line in ("world", f"index {task.corpus}", "demo", evaluation, f"warmup {run.path}"):
        assert "already in use" in run_cli(f"{line} --out existing", exit_code=1)
    assert Path("existing").read_text() == "existing"


def test_flags_override_toml_preset_and_defaults(tmp_path):
    (tmp_path / "c.toml").write_text("max_context = 100\nmini_batches = 4")
    settings = configure("paper", tmp_path / "c.toml", {"mini_batches": "8"})
    assert (settings.alpha, settings.mode) == (0.8, "free")
    assert (settings.max_context, settings.mini_batches) == (100, 8)
    assert resolve_settings("none") == Settings()
    assert [name for name in PRESETS if resolve_settings(name).mask_overlong] == ["paper"]


def test_preset_method_table_applies_only_to_its_method():
    plus, grpo = configure(None, None, {}), configure(None, None, {"method": "grpo"})
    assert (plus.method, plus.group_size, grpo.group_size) == ("sarl-plus", 3, 12)
    assert configure(None, None, {"group_size": 5}).group_size == 5
    assert configure("gpu", None, {}).learning_rate == 1e-5
    assert configure("paper", None, {}).method == "sarl"


def test_settings_page_is_up_to_date():
    generator = runpy.run_path(ROOT / "docs" / "generate_settings.py")
    page = generator["OUTPUT_PATH"].read_text(encoding="utf-8")
    assert page == generator["render_page"](), "run `python docs/generate_settings.py`"
    names = {*Settings.model_fields}
    names.update(*(method.settings_class.model_fields for method in METHODS.values()))
    assert [name for name in names if f"| `{name}` |" not in page] == []


def test_help_and_search_do_not_import_torch(task):
    program = f"""
import sys, sarl
from sarl.cli import COMMANDS, main
sarl.dual_reward([True]), sarl.f1("a", ["b"])
for arguments in [["--help"], ["search", {str(task.index)!r}, "box"]]:
    assert main(arguments) == 0
for name in COMMANDS:
    assert main([name, "--help"]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_help_lists_only_the_options_of_each_command(run_cli):
    flags = {name: parse_help(run_cli(f"{name} --help")) for name in COMMANDS}
    assert {"--port", "--top-k", "--device", "--method"} <= flags["serve"].keys()
    for name in ("serve", "ask", "eval"):
        training_flags = {"--learning-rate", "--alpha", "--teach-answers", "--repeat-cost"}
        assert training_flags.isdisjoint(flags[name])
    assert "--vllm" not in flags["serve"]
    assert "--outcome" in flags["eval"]
    assert "--clip-low" not in flags["warmup"]
    assert "--teach-stopping" in flags["warmup"]
    assert f"choices: {', '.join(METHODS)}" in flags["train"]["--method"]
    assert "choices: guided, free" in flags["train"]["--mode"]
    assert "squad_f1" in flags["compare"]["--metric"]


@pytest.mark.parametrize(
    ("line", "flag", "expected_default"),
    [
        ("train", "--group-size", "2"),
        ("train --preset cpu", "--learning-rate", "7e-5"),
        ("warmup", "--learning-rate", "0.0004"),
        ("train", "--credit", "split"),
        ("train --method grpo", "--group-size", "4"),
        ("train --preset gpu", "--learning-rate", "1e-5"),
        ("train --preset none", "--search-first", "false"),
        ("ask", "--top-k", "1"),
        ("search", "--top-k", "3"),
        ("demo", "--max-turns", "5"),
        ("demo", "--steps", "30"),
    ],
)
def test_help_shows_the_resolved_default(run_cli, line, flag, expected_default):
    assert parse_help(run_cli(f"{line} --help"))[flag].endswith(f"[default: {expected_default}]")


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("write_questions", "questions index --out q.jsonl"),
        ("evaluate", "eval run --questions q.jsonl"),
        ("build_index", "index corpus.jsonl --out index"),
        ("compare", "compare a b"),
        ("train", "train --questions q.jsonl --index index --out run"),
        ("resume", "train --resume run"),
        ("warm_up", "warmup source --out model"),
    ],
)
def test_omitted_flags_leave_the_api_defaults(record_api_call, name, line):
    parameters = inspect.signature(getattr(sarl, name)).parameters
    _, options = record_api_call(name, line)
    # `eval` saves by default, and passes `last` and `endpoint` on to `Agent.load`.
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    defaults |= {"output_root": "evals", "last": False, "endpoint": None}
    assert options == {key: defaults[key] for key in options}


def test_flag_values_reach_the_api_unchanged(record_api_call):
    arguments, options = record_api_call(
        "resume",
        "train --resume none --questions a '[1]' --columns question=Q answers=A=B --preset none "
        "--vllm '' --no-penalty --search-first --steps 1 --steps=2 --seed -1 --track none "
        "--instructions '- Search first' --index null",
    )
    assert arguments == ("none", ["a", "[1]"], "null")
    assert options == {
        **{"columns": {"question": "Q", "answers": "A=B"}, "preset": "none", "vllm": ""},
        **{"penalty": False, "search_first": True, "steps": "2", "seed": "-1", "track": "none"},
        **{"instructions": "- Search first", "workers": 1, "validation": None, "ray": None},
    }
    assert record_api_call("build_index", "index c --out i --encoder ''")[1]["encoder"] == ""


def test_hidden_flags_are_accepted(record_api_call):
    assert record_api_call("Agent.load", "ask run Why? --query-heat 2")[1]["query_heat"] == "2"


@pytest.mark.parametrize(
    "tokens",
    [
        *(
            [text]
            for text in ("1990", "-5", "[1, 2]", '{"a": 1}', "None", "- a list item", "@file")
        ),
        *(["--", text] for text in ("--json", "--help", "-h", "--version", "--", "--a=b c")),
    ],
)
def test_query_stays_a_string(run_cli, task, monkeypatch, tokens):
    queries = []
    monkeypatch.setattr(sarl.Bm25Index, "search", lambda _, query, top_k: queries.append(query))
    run_cli(f"search {task.index} {shlex.join(tokens)}")
    assert queries == tokens[-1:]


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("", "a command is required"),
        ("trian", 'Did you mean "train"?'),
        ("search index", "QUERY requires an argument"),
        ("search index query extra", "extra"),
        ("search index query --top 2", "Unknown option: --top"),
        ("serve run --learning-rate 1", "Unknown option: --learning-rate"),
        ("train --method", "--method requires an argument"),
        ("train --questions --index index", "--questions"),
        ("train --resume a --out b", "--out is for a new run"),
        ("index corpus --out index --columns text", "FIELD=NAME"),
        ("compare a b --metric bleu", "squad_f1"),
        ("search 'no\x1b[2J\nindex' query", "no [2J index"),
    ],
)
def test_usage_error_prints_one_line(run_cli, line, expected_error):
    [error] = run_cli(line, exit_code=1).splitlines()
    assert expected_error in error


def test_custom_method_fields_are_flags(run_cli, run, monkeypatch):
    Path("custom_cli_method.py").write_text(CUSTOM_METHOD)
    Path("custom.toml").write_text('method = "custom_cli_method:Custom"')
    monkeypatch.syspath_prepend(Path.cwd())
    for selector in ("--method custom_cli_method:Custom", "--config custom.toml"):
        output = run_cli(f"ask {run.path} --search-cost 3 --no-strict Why? {selector}")
        assert "Received 3.0 False Why?" in output
        assert "[default: 0.25]" in parse_help(run_cli(f"train {selector} -h"))["--search-cost"]
    error = run_cli(f"ask {run.path} Why? {selector} --search-cots 3", exit_code=1)
    assert "Did you mean --search-cost?" in error


def test_ask_reports_a_truncated_answer(run_cli, run):
    line = f"ask {run.path} 'Which colour is box 3?' --answer-tokens 1"
    result = json.loads(run_cli(f"{line} --json"))
    assert result["answer"]
    assert result["finish_reason"] == "length"
    assert "cut at a token limit (see --answer-tokens" in run_cli(line)


def test_table_keeps_text_literal_and_on_one_line(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    name = "[bold]run[/bold] :smile: " + "long " * 40 + "end"
    print_table([["", "EM"], [name, "0.500"], ["東京\x1b\n!", "1"]])
    assert capsys.readouterr().out.splitlines() == [
        "EM".rjust(len(name) + 7),
        f"{name}  0.500",
        "東京 !" + "1".rjust(len(name) + 1),
    ]
