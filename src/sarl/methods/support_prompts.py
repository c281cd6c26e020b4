"""The prompts of the method `support`. Their wording was chosen on granite-4.0-350m."""

from sarl.agent.auxiliary import PromptTemplate

INSTRUCTIONS = "You answer questions strictly from the documentation that you are given."
# Each request follows the passages and the question, so all of them share that KV cache prefix.
VERDICT_REQUEST = "Is the answer in the passages? Yes or No."
PASSAGE_VERDICT_REQUEST = "Is the passage relevant to the question? Yes or No."
STATED_CONFIDENCE_REQUEST = (
    " Reply with that word and your confidence in it, from 50% to 100%, and nothing else."
)
QUOTE_REQUEST = "Quote the sentence of the passage that answers the question."
ANSWER_REQUEST = (
    "Answer in one to three sentences, from the passages alone. Put commands and names in "
    "backticks. After each statement, cite its passage by number, as in [1]."
)
CITATION_REQUEST = "Which passage supports that answer? Reply with its number, as in [1]."

SMALL_TALK = "greeting"
TRIAGE = PromptTemplate(
    f"Classify the message as a technical question or a {SMALL_TALK}.",
    "verdict",
    (
        ("Hi there", SMALL_TALK),
        ("reset password", "question"),
        ("Great, that worked!", SMALL_TALK),
        ("Thanks, and on Windows?", "question"),
        ("How are you?", SMALL_TALK),
    ),
    choices=("question", SMALL_TALK),
)
_EARLIER = "\nEarlier question: How do I export a report?"
STANDALONE_QUESTION = PromptTemplate(
    "Rewrite the question so that it is clear without the earlier one.",
    "search",
    (
        (f"Can I schedule that?{_EARLIER}", "Can I schedule the export of a report?"),
        (f"How do I add a user?{_EARLIER}", "How do I add a user?"),
        (f"And a dashboard?{_EARLIER}", "How do I export a dashboard?"),
    ),
)
NEXT_QUERY = PromptTemplate(
    "The answer was not found yet. Write a search query in the terms that a manual would use.",
    "search",
    (
        ("How do I get back a file that I threw away?", "restore deleted file"),
        ("The app keeps kicking me out. Can I stay in longer?", "session timeout setting"),
    ),
)
