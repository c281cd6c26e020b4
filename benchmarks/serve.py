"""`sarl serve`: answers per second for one client and for many, and its resident memory."""

import re
import subprocess
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
from harness import SARL_COMMAND, create_parser, temporary_index

from sarl.data.questions import read_questions

ROUND_COUNT = 5


def get_resident_gib(pid: int) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 2**20


def read_server_url(server: subprocess.Popen) -> str:
    """Return the address that the server logs once it listens."""
    output = ""
    for line in server.stderr:
        if match := re.search(r"http://[\d.]+:\d+", line):
            # Drains the request log, which would fill the pipe.
            threading.Thread(target=server.stderr.read, daemon=True).start()
            return match[0]
        output += line
    raise SystemExit(f"sarl serve exited before it listened:\n{output}")


def measure_throughput(client: openai.OpenAI, questions: Iterable[str], concurrency: int) -> float:
    """Ask `questions` from `concurrency` threads, and return the answers per second."""
    [model] = client.models.list().data

    def ask_question(question: str) -> None:
        messages = [{"role": "user", "content": question}]
        client.chat.completions.create(model=model.id, messages=messages)

    start = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        answer_count = len(list(pool.map(ask_question, questions)))
    return answer_count / (time.perf_counter() - start)


def main() -> None:
    parser = create_parser(__doc__, needs_data=True)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=1000, help="from all clients together")
    parser.add_argument("--serial-requests", type=int, default=20, help="from one client")
    options = parser.parse_args()
    # No question is asked twice, so no answer comes from the prefix cache.
    questions = (q.question for q in read_questions(options.data / "nq-train.jsonl"))
    with temporary_index(options.data) as index:
        command = [*SARL_COMMAND, "serve", options.model, "--index", index, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                client = openai.OpenAI(base_url=f"{read_server_url(server)}/v1", api_key="none")
                measure_throughput(client, islice(questions, 2), 1)  # warm-up
                serial = measure_throughput(client, islice(questions, options.serial_requests), 1)
                print(f"1 client: {serial:.2f} answers per second", flush=True)
                round_size = options.requests // ROUND_COUNT
                for request_count in range(round_size, options.requests + 1, round_size):
                    batch = islice(questions, round_size)
                    speedup = measure_throughput(client, batch, options.clients) / serial
                    print(
                        f"{options.clients} clients: {speedup:.1f} times that; "
                        f"{get_resident_gib(server.pid):.2f} GiB after {request_count} requests",
                        flush=True,
                    )
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
