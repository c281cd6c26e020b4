import json
import re
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

# Takes a query and a count, and returns passages with "id", "title" and "text".
Search = Callable[[str, int], list[dict[str, str]]]


class Agent:
    def __init__(self, directory: str, search: Search) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(directory, add_prefix_space=False)
        self.search = search
        self.spec = json.loads(Path(directory, "agent.json").read_bytes())
        self.settings = self.spec["settings"]

    def ask(self, question: str) -> str:
        self.cache = DynamicCache(config=self.model.config)
        self.shown_ids, self.sampled_length = set[str](), 0
        self.ids = self.encode(self.spec["prompt"], plain=False)
        self.ids += self.encode(f" {self.escape(question)}")
        self.append(self.spec["frames"]["user_to_assistant"], plain=False)
        search_count, max_turns = 0, self.settings["max_turns"]
        for turn in range(max_turns):
            is_budget_spent = search_count == self.settings["max_searches"]
            if self.settings["mode"] == "free":
                action, text = self.run_free_turn()
            else:
                action, text = self.run_guided_turn(
                    turn == 0, is_budget_spent or turn == max_turns - 1
                )
            if (text and action == "answer") or not (text or self.spec["hint"]):
                return text
            result = self.spec["hint"]
            if text:
                result = (
                    "No searches are left. Answer now." if is_budget_spent else self.retrieve(text)
                )
                result = f"<information>\n{self.escape(result)}\n</information>"
                search_count += not is_budget_spent
            has_newline = str(self.tokenizer.decode(self.ids[-1:])).endswith(">\n")
            self.append(f"{result}\n" if has_newline else f"\n{result}\n")
        return ""

    def run_free_turn(self) -> tuple[str, str]:
        self.append(opening := self.spec["frames"]["open_thought"], plain=False)
        text = self.generate(self.settings["turn_tokens"], self.spec["stop"], opening)
        match = re.search(r"(?s).*<(search|answer)>(.*?)</\1>", self.remove_thought(text))
        return (match[1], match[2].strip()) if match else ("", "")

    def run_guided_turn(self, first: bool, last: bool) -> tuple[str, str]:
        """The loop writes the tags. The model selects one and generates its content."""
        if (limit := self.settings["think_tokens"]) and self.spec["native_thought"]:
            opening, closing = self.spec["native_thought"]
            self.append(opening, plain=False)
            self.generate_field(closing, ["</think>"], limit)
        elif limit:
            self.append("<think>")
            self.generate_field(" </think>", self.spec["stop"], limit)
            self.append("\n")
        search, answer = self.encode("<search>"), self.encode("<answer>")
        searching = not last
        if searching and not (first and self.settings["search_first"]):
            while search[0] == answer[0]:
                self.ids.append(search.pop(0))
                answer.pop(0)
            logits = self.compute_next_logits()
            searching = bool(logits[search[0]] >= logits[answer[0]])
        self.ids += search if searching else answer
        action, limit = ("search", "query_tokens") if searching else ("answer", "answer_tokens")
        return action, self.generate_field(f" </{action}>", self.spec["stop"], self.settings[limit])

    def generate_field(self, closing: str, stop: list[str], limit: int) -> str:
        text = self.generate(limit, stop)
        content = re.split("|".join(stop), text)[0]
        if remainder := text[len(content) :]:
            endings = (e for e in (closing, closing.lstrip()) if e.startswith(remainder))
            closing = next(endings, remainder + closing).removeprefix(remainder)
        self.append(closing, plain=False)
        return content.rstrip("\ufffd").strip() or content.strip()

    def generate(self, limit: int, stop: list[str], prefix: str = "") -> str:
        start, text = len(self.ids), prefix
        while len(self.ids) < start + limit and not any(
            string in self.remove_thought(text) for string in stop
        ):
            self.ids.append(int(self.compute_next_logits().argmax()))
            self.sampled_length = len(self.ids)
            text = prefix + str(self.tokenizer.decode(self.ids[start:], skip_special_tokens=True))
            if self.ids[-1] in self.spec["end_ids"]:
                break
        return text

    def remove_thought(self, text: str) -> str:
        is_native = self.spec["native_thought"] and self.settings["mode"] == "free"
        return re.sub(r"(?s)<think>.*?(</think>|$)", "", text) if is_native else text

    def append(self, text: str, plain: bool = True) -> None:
        """A leading newline may merge with the last token, unless the model sampled that."""
        if text.startswith("\n") and len(self.ids) > self.sampled_length:
            last_text = str(self.tokenizer.decode(self.ids[-1:]))
            if last_text.strip() and self.encode(last_text) == self.ids[-1:]:
                text, self.ids = last_text + text, self.ids[:-1]
        self.ids += self.encode(text, plain)

    def retrieve(self, query: str) -> str:
        lines, top_k = [], self.settings["top_k"]
        results = self.search(query, top_k + len(self.shown_ids))
        for passage in [p for p in results if p["id"] not in self.shown_ids][:top_k]:
            title, text = self.trim(passage["title"]), self.trim(passage["text"])
            if re.search(r"(?m)^ *(`{3}|\| --- \|)", text):  # code and tables keep their lines
                lines.append(f"{' '.join(title.split())}:")
                lines += [f"  {line}".rstrip() for line in text.splitlines()]
            else:
                lines.append(" ".join(f"{title}: {text}".removeprefix(": ").split()))
            if not self.settings["repeat_passages"]:
                self.shown_ids.add(passage["id"])
        return "\n".join(lines) or "No passage matches."

    def trim(self, text: str) -> str:
        spans = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        excess = spans["offset_mapping"][self.settings["passage_tokens"] :]
        return text[: excess[0][0]] if excess else text

    @torch.no_grad()
    def compute_next_logits(self) -> torch.Tensor:
        new_ids = torch.tensor([self.ids[self.cache.get_seq_length() :]], device=self.model.device)
        output = self.model(new_ids, past_key_values=self.cache, logits_to_keep=1)
        return torch.as_tensor(output.logits[0, -1])

    def escape(self, text: str) -> str:
        return re.sub(self.spec["escaped"], "&lt;", text, flags=re.IGNORECASE)

    def encode(self, text: str, plain: bool = True) -> list[int]:
        return list(
            self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=plain)
        )
