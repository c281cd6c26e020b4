"""The hindsight teacher: a policy without a model, which knows a question's gold labels.

It searches for the question, and then for phrases of the text that it was shown. The labels only
select among those queries, so they never enter a prompt.
"""

import random
from dataclasses import dataclass

from sarl.agent.episode import Assessment, Turn
from sarl.agent.loop import retrieve_unseen
from sarl.agent.tokenizer import Tokenizer
from sarl.config.settings import EpisodeSettings
from sarl.data.scoring import contains_answer, cover_exact_match, exact_match
from sarl.data.types import Passage, Question
from sarl.methods.phrases import find_key_phrases, find_mention, find_names, get_terms
from sarl.retrieval.local_index import LocalIndex
from sarl.retrieval.retriever import Retriever

MAX_CANDIDATE_QUERIES = 24
# A query that is repeated returns the next best passages. The teacher looks this many calls ahead.
LOOKAHEAD_SEARCHES = 3
# The probability of a wrong query before a correct one, which demonstrates the recovery from it.
DETOUR_PROBABILITY = 0.3
ANSWER_THOUGHT = "That settles it."


def is_guessable(question: Question) -> bool:
    """Return whether a gold answer is yes, no, or part of the question, as in a comparison."""
    is_yes_or_no = any(exact_match(answer, ["yes", "no"]) for answer in question.answers)
    return is_yes_or_no or bool(cover_exact_match(question.question, question.answers))


def _compute_coverage(terms: set[str], known_terms: set[str]) -> float:
    return len(terms & known_terms) / max(1, len(terms))


@dataclass(frozen=True)
class TeacherTurn:
    turn: Turn
    draft: Turn | None = None
    """An answer in place of this turn: the gold one, or a guess if the evidence is incomplete."""
    assessment: Assessment | None = None
    """Of the search before this turn. The first turn and a detour have none."""
    is_detour: bool = False
    """Whether the query is wrong on purpose, and so must carry no loss."""


class Teacher:
    """The teacher of one question."""

    def __init__(
        self,
        question: Question,
        retriever: Retriever,
        tokenizer: Tokenizer,
        settings: EpisodeSettings,
    ) -> None:
        self._question, self._retriever = question, retriever
        self._tokenizer, self._settings = tokenizer, settings
        self._extractive_answers = () if is_guessable(question) else question.answers

    def has_evidence(self, shown: list[Passage]) -> bool:
        """Return whether the `shown` passages complete the search.

        With several gold passages, all are required. With one or none, any passage that contains
        a gold answer suffices.
        """
        gold_ids = set(self._question.gold_ids)
        found = [passage for passage in shown if self.is_evidence(passage)]
        return gold_ids <= {passage.id for passage in found} if len(gold_ids) > 1 else bool(found)

    def is_evidence(self, passage: Passage) -> bool:
        gold_ids = self._question.gold_ids
        if passage.id in gold_ids:
            return True
        return len(gold_ids) <= 1 and contains_answer(passage, self._extractive_answers)

    def adds_evidence(self, shown: list[Passage], passages: list[Passage]) -> bool:
        shown_ids = {passage.id for passage in shown}
        return any(p.id not in shown_ids and self.is_evidence(p) for p in passages)

    def get_answer(self, shown: list[Passage]) -> str:
        """Return a gold answer, preferring one that the `shown` passages contain."""
        answers = self._question.answers
        return max(answers, key=lambda answer: any(contains_answer(p, [answer]) for p in shown))

    async def find_query(self, shown: list[Passage]) -> str:
        """Return the query that adds evidence to `shown` in the fewest searches, or ""."""
        best_query, best_page = "", 1 if self._settings.repeat_passages else LOOKAHEAD_SEARCHES
        top_k, shown_ids = self._settings.top_k, {passage.id for passage in shown}
        for query in self._list_candidates(shown):
            for rank, passage in enumerate(await self._search(query, shown, best_page * top_k)):
                if passage.id not in shown_ids and self._supports(passage, query):
                    best_query, best_page = query, rank // top_k
                    break
            if not best_page:
                break
        return best_query

    async def demonstrate(self, seed: int) -> list[TeacherTurn]:
        """Return searches that collect all of the evidence and an answer, or [] if none do."""
        settings, rng = self._settings, random.Random(seed)
        max_searches = min(settings.max_turns - 1, settings.max_searches or settings.max_turns)
        if not self._question.answers or not max_searches:
            return []
        turns = [TeacherTurn(await self._run_search(self._question.question, []))]
        shown, allows_detour = turns[0].turn.passages, rng.random() < DETOUR_PROBABILITY
        while not self.has_evidence(shown):
            if len(turns) == max_searches or not (query := await self.find_query(shown)):
                return []
            allows_detour &= len(turns) + max(1, len(self._list_missing_ids(shown))) < max_searches
            if allows_detour and (detour := await self._find_detour(query, shown, rng)):
                turns.append(TeacherTurn(detour, is_detour=True))
                shown, allows_detour = shown + detour.passages, False
                continue
            turn = await self._run_search(query, shown)
            draft = Turn("answer", self._guess_answer(shown, rng), ANSWER_THOUGHT)
            turns.append(TeacherTurn(turn, draft, self._assess(shown, turn)))
            shown = shown + turn.passages
        if any(self._is_truncated(passage) and self.is_evidence(passage) for passage in shown):
            return []
        answer = Turn("answer", self.get_answer(shown), ANSWER_THOUGHT)
        return [*turns, TeacherTurn(answer, answer, self._assess(shown, answer))]

    async def repeat_last_search(self, turns: list[TeacherTurn]) -> Turn:
        """Return the search that the last query of a demonstration would give a second time."""
        shown = [passage for step in turns for passage in step.turn.passages]
        return await self._run_search(turns[-2].turn.text, shown)

    def _supports(self, passage: Passage, query: str) -> bool:
        """Without gold ids, a name counts only if the passage with the answer is about it."""
        is_related = self._question.gold_ids or query == self._question.question
        return self.is_evidence(passage) and bool(
            is_related or get_terms(query) & get_terms(passage.title or passage.text)
        )

    def _list_candidates(self, shown: list[Passage]) -> list[str]:
        """Return queries that consist of visible text, the most promising first."""
        question = self._question.question
        sources = shown
        if len(self._question.gold_ids) > 1:  # a distractor's names are no reason to search
            sources = [passage for passage in shown if self.is_evidence(passage)]
        text = "\n".join([question, *map(self._get_visible_text, sources)])
        titles, names = list[str](), find_names(text)
        if missing := self._read_missing_passages(shown):
            titles = [find_mention(passage.title, text) for passage in missing]
            title_terms = get_terms(" ".join(passage.title for passage in missing))
            terms = title_terms | get_terms(" ".join(passage.text for passage in missing))
            names = [name for name in names if get_terms(name) <= terms]
            names.sort(key=lambda name: (-len(get_terms(name) & title_terms), -len(name)))
            titles.sort(key=lambda title: text.lower().find(title.lower()))
        candidates = [*filter(None, titles), question, *names]
        return list(dict.fromkeys(candidates))[:MAX_CANDIDATE_QUERIES]

    def _list_missing_ids(self, shown: list[Passage]) -> list[str]:
        shown_ids = {passage.id for passage in shown}
        return [gold_id for gold_id in self._question.gold_ids if gold_id not in shown_ids]

    def _read_missing_passages(self, shown: list[Passage]) -> list[Passage]:
        """Return the gold passages that `shown` lacks. Only a local index can look them up."""
        if not isinstance(retriever := self._retriever, LocalIndex):
            return []
        missing_ids = self._list_missing_ids(shown)
        passages = (p for i in missing_ids for p in retriever.store.find_by_field("id", i))
        return [passage for passage in passages if passage.id in missing_ids]

    async def _find_detour(
        self, query: str, shown: list[Passage], rng: random.Random
    ) -> Turn | None:
        """Return a search for a random visible name other than `query`, if it finds no evidence."""
        names = [n for n in self._list_names(shown) if not get_terms(n) & get_terms(query)]
        if not (names := [name for name in names if not name[0].isdigit()]):
            return None
        turn = await self._run_search(rng.choice(names), shown)
        return None if self.adds_evidence(shown, turn.passages) else turn

    def _guess_answer(self, shown: list[Passage], rng: random.Random) -> str:
        """Return an answer that the policy might give early, of the same kind as the gold one."""
        answer = self._question.answers[0]
        if not self._extractive_answers:
            return answer
        names, has_digit = self._list_names(shown), any(map(str.isdigit, answer))
        same_kind = [name for name in names if any(map(str.isdigit, name)) == has_digit]
        return rng.choice(same_kind or names or ["unknown"])

    def _assess(self, shown: list[Passage], next_turn: Turn) -> Assessment:
        """The unresolved constraint is the key phrase that the evidence so far covers least."""
        question, evidence = self._question.question, list(filter(self.is_evidence, shown))
        phrases = find_key_phrases(question) or [question]
        if next_turn.action == "answer":
            return Assessment("; ".join(phrases), "All are resolved.", complete=True)
        terms = get_terms(" ".join(f"{passage.title} {passage.text}" for passage in evidence))
        unresolved = min(phrases, key=lambda phrase: _compute_coverage(get_terms(phrase), terms))
        query = "the question" if next_turn.text == question else next_turn.text
        analysis = f"Unresolved: {unresolved}. Search for {query}."
        return Assessment("; ".join(phrases), analysis, complete=False)

    def _list_names(self, shown: list[Passage]) -> list[str]:
        return find_names("\n".join(map(self._get_visible_text, shown)))

    def _get_visible_text(self, passage: Passage) -> str:
        return self._tokenizer.trim(passage.text, self._settings.passage_tokens)

    def _is_truncated(self, passage: Passage) -> bool:
        return self._get_visible_text(passage) != passage.text

    async def _run_search(self, query: str, shown: list[Passage]) -> Turn:
        passages = await self._search(query, shown, self._settings.top_k)
        thought = f"I need {query}." if shown else "I will search for the question."
        return Turn("search", " ".join(query.split()), thought, queries=[query], passages=passages)

    async def _search(self, query: str, shown: list[Passage], top_k: int) -> list[Passage]:
        return await retrieve_unseen(self._retriever, query, top_k, shown, self._settings)
