"""Generate one question from a passage: a fact, a how-to, a two-hop or an unanswerable one."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from sarl.data.scoring import contains_answer, cover_exact_match
from sarl.data.types import Passage, Question
from sarl.question_generation import candidates, validation
from sarl.question_generation.steps import StepRunner
from sarl.question_generation.validation import BLANK, QuestionRejectedError
from sarl.retrieval.bm25 import Bm25Index
from sarl.retrieval.terms import extract_terms

MAX_TARGET_PASSAGES, SECOND_HOP_ATTEMPTS, PRODUCT_ATTEMPTS, MAX_PRODUCT_WORDS = 50, 2, 4, 3
_QUESTION_PROMPT = "Which question?"


@dataclass(frozen=True)
class QuestionGenerator:
    """The public methods raise `QuestionRejectedError` if the model's output is not usable.

    A question's `metadata` has its `kind`.
    """

    steps: StepRunner
    index: Bm25Index
    rng: random.Random

    async def generate_single_hop(self, passage: Passage) -> Question:
        # The answer comes first: a small model's question seldom has a short extractive answer.
        if answers := candidates.find_task_answers(passage, self.index):
            question = await self._generate_how_to(passage, answers)
            return _create_question("how-to", question, answers, passage)
        if code_spans := candidates.find_code_spans(passage):
            answer = self.rng.choice(code_spans)
        else:
            answer = await self.steps.run_step("picker", "Which fact?", passage)
        question = await self._generate_fact(passage, answer)
        return _create_question("fact", question, (answer,), passage)

    async def generate_linked_two_hop(
        self, passage: Passage, is_eligible: Callable[[Passage], bool]
    ) -> Question:
        """Ask about a document that `passage` names, and describe it instead of naming it.

        The second passage satisfies `is_eligible`.
        """
        bridges = (
            (name, targets)
            for name, targets in candidates.find_bridges(passage, self.index)
            if targets and is_eligible(targets[0]) and not cover_exact_match(passage.title, name)
        )
        bridge, targets = next(bridges, ("", []))
        if not bridge:
            raise QuestionRejectedError("the passage names no other document")
        first_hop = await self._generate_fact(passage, bridge)
        target, second_hop, answers = await self._generate_second_hop(bridge, targets)
        question = await self._compose_hops(passage, first_hop, bridge, second_hop, answers)
        return _create_question("two-hop", question, answers, passage, target)

    async def generate_titled_two_hop(self, source: Question, passage: Passage) -> Question:
        """Ask `source` with its document's name replaced by what the introduction says of it."""
        bridge = candidates.get_document_name(passage.title)
        if not (introduction := candidates.find_introduction(passage, self.index)):
            raise QuestionRejectedError("its document has no introduction that names it")
        first_hop = await self._generate_fact(introduction, bridge)
        question = await self._compose_hops(
            introduction, first_hop, bridge, source.question, source.answers
        )
        question_id = f"{passage.id}/2t"  # an introduction serves several passages
        two_hop = _create_question("two-hop", question, source.answers, introduction, passage)
        return replace(two_hop, id=question_id)

    async def generate_unanswerable(self, source: Question, passage: Passage) -> Question:
        """Ask the question `source` about a product that no passage of the index names."""
        product = await self._sample_unknown_product(passage)
        name_pattern = _compile_name(candidates.get_document_name(passage.title))
        question, replacement_count = name_pattern.subn(lambda _: product, source.question)
        if not replacement_count:
            question = await self.steps.run_step(
                "product_rewriter", question, f"Product: {product}"
            )
        validation.validate_question(question, source.answers)
        if not cover_exact_match(question, product):
            raise QuestionRejectedError("the question omits the other product")
        return Question(
            f"{passage.id}/0", question, (), metadata={"kind": "unanswerable"}, unanswerable=True
        )

    async def _compose_hops(
        self,
        first_passage: Passage,
        first_hop: str,
        bridge: str,
        second_hop: str,
        answers: tuple[str, ...],
    ) -> str:
        if contains_answer(first_passage, answers):
            raise QuestionRejectedError("the first passage already contains the answer")
        question = await self.steps.run_step(
            "composer", second_hop, f"Hidden: {bridge}", f"Clue: {first_hop}"
        )
        validation.validate_question(question, (*answers, bridge))
        validation.require_both_hops(question, first_hop, second_hop, bridge)
        return question

    async def _generate_how_to(self, passage: Passage, answers: tuple[str, ...]) -> str:
        question = await self.steps.run_step(
            "how_to", _QUESTION_PROMPT, passage, f"Answer: {answers[0]}"
        )
        await self._verify_question(question, answers, passage)
        return question

    async def _generate_fact(self, passage: Passage, answer: str) -> str:
        validation.validate_answer(answer, passage)
        # Without the blank, a small model asks what the passage is about, whatever the answer.
        pattern = _compile_name(answer)
        title = "" if pattern.search(passage.title) else passage.title
        masked = replace(passage, title=title, text=pattern.sub(BLANK, passage.text))
        question = await self.steps.run_step("asker", _QUESTION_PROMPT, masked, f"Answer: {answer}")
        await self._verify_question(question, (answer,), passage)
        return question

    async def _verify_question(
        self, question: str, answers: tuple[str, ...], passage: Passage
    ) -> None:
        validation.validate_question(question, answers)
        validation.require_retrievable(question, passage, self.index)
        prediction = await self.steps.run_step("answerer", question, passage)
        validation.require_same_answer(prediction, answers)

    async def _generate_second_hop(
        self, bridge: str, targets: list[Passage]
    ) -> tuple[Passage, str, tuple[str, ...]]:
        """Return one of `targets`, a question on it, and the answers. How-to ones come first."""
        targets = self.rng.sample(targets, min(len(targets), MAX_TARGET_PASSAGES))
        tasks = [(target, candidates.find_task_answers(target, self.index)) for target in targets]
        tasks.sort(key=lambda task: not task[1])
        for target, answers in tasks[:SECOND_HOP_ATTEMPTS]:
            try:
                if answers:
                    return target, await self._generate_how_to(target, answers), answers
                return target, *await self._generate_about_subject(target, bridge)
            except QuestionRejectedError as error:
                last_error = error
        raise last_error

    async def _generate_about_subject(
        self, passage: Passage, subject: str
    ) -> tuple[str, tuple[str, ...]]:
        question = await self.steps.run_step(
            "follower", _QUESTION_PROMPT, passage, f"Subject: {subject}"
        )
        if not cover_exact_match(question, subject):
            raise QuestionRejectedError("the second question omits the bridge entity")
        answer = await self.steps.run_step("answerer", question, passage)
        validation.validate_answer(answer, passage)
        validation.validate_question(question, (answer,))
        return question, (answer,)

    async def _sample_unknown_product(self, passage: Passage) -> str:
        """Return a name with a word that occurs nowhere in the index."""
        subject = passage.title.partition(": ")[0] or passage.text[:200]
        for _ in range(PRODUCT_ATTEMPTS):
            seed = self.rng.getrandbits(56)
            name = await self.steps.run_step("product_namer", "Which product?", subject, seed=seed)
            words = [word for word in name.split() if not word.islower() and extract_terms(word)]
            is_unknown = any(not self.index.search(word, 1) for word in words)
            if is_unknown and len(name.split()) <= MAX_PRODUCT_WORDS:
                return name
        raise QuestionRejectedError("the model named no product that the index lacks")


def _compile_name(name: str) -> re.Pattern[str]:
    """Match `name` as a whole, with its backticks or manual section. An empty one never matches."""
    pattern = re.escape(name).replace(r"\-", "[- ]") if name[:1].isalnum() else re.escape(name)
    return re.compile(rf"`?(?<!\w){pattern or '(?!)'}(?!\w)(\(\d?\w?\))?`?", re.I | re.ASCII)


def _create_question(
    kind: str, text: str, answers: tuple[str, ...], *passages: Passage
) -> Question:
    gold_ids = tuple(passage.id for passage in passages)
    question_id = f"{gold_ids[0]}/{len(gold_ids)}"
    return Question(question_id, text, answers, gold_ids, metadata={"kind": kind})
