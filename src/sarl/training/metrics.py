"""A step's logs: one record for each episode, and one row of metrics."""

from collections import Counter
from collections.abc import Sequence

from sarl.agent.episode import Episode
from sarl.data.types import Question
from sarl.evaluation.awareness import get_evidence_completeness
from sarl.evaluation.records import Record, build_episode_record, mean, summarize
from sarl.methods.base import Method
from sarl.methods.score import Score
from sarl.training.advantages import Group
from sarl.training.trainer import Update

TRANSITIONS = ("wrong_to_right", "right_to_right", "wrong_to_wrong", "right_to_wrong")
UPDATE_METRICS = ("loss", "grad_norm", "entropy", "kl", "clip_fraction", "sampler_gap")


def build_training_records(step: int, groups: Sequence[Group], method: Method) -> list[Record]:
    return [
        {"step": step, "group": group.number}
        | _build_record(group.question, episode, score, method.settings.threshold)
        for group in groups
        for episode, score in zip(group.episodes, group.scores, strict=True)
    ]


def _build_record(
    question: Question, episode: Episode, score: Score | None, threshold: float
) -> Record:
    outcomes = score.outcomes if score else []
    labels = ["right" if outcome >= threshold else "wrong" for outcome in outcomes] or ["wrong"]
    completeness = get_evidence_completeness(question, episode) if question.gold_ids else []
    return {
        "reward": score.reward if score else None,
        "reward_components": score.components if score else {},
        "span_rewards": [credit.reward for credit in score.credits] if score else [],
        "outcomes": outcomes,
        "revised": bool(episode.revision) or len(outcomes) > 1,
        "transition": f"{labels[0]}_to_{labels[-1]}",
        "evidence_complete": completeness,
        **build_episode_record(question, episode),
    }


def compute_step_metrics(
    signals: list[bool], records: list[Record], updates: list[Update]
) -> Record:
    """Return a step's metrics. `signals` says for each group whether it had a training signal."""
    scored = [record for record in records if not record["error"]]
    transitions = [record["transition"] for record in scored]
    revised_transitions = [record["transition"] for record in scored if record["revised"]]
    assessments = [assessment for record in scored for assessment in record["assessments"]]
    applied_updates = [update for update in updates if update.applied]
    return {
        "reward": mean(record["reward"] for record in scored),
        "first_accuracy": mean(transition.startswith("right") for transition in transitions),
        "final_accuracy": mean(transition.endswith("right") for transition in transitions),
        "groups_with_signal": mean(signals),
        **summarize(records),
        "revised": mean(record["revised"] for record in scored),
        **{name: mean(transition == name for transition in transitions) for name in TRANSITIONS},
        "repairs": mean(transition == "wrong_to_right" for transition in revised_transitions),
        "breaks": mean(transition == "right_to_wrong" for transition in revised_transitions),
        "assessor_accuracy": mean(
            assessment["complete"] == is_complete
            for record in scored
            for assessment, is_complete in zip(
                record["assessments"], record["evidence_complete"], strict=False
            )
        ),
        "complete_verdicts": mean(assessment["complete"] for assessment in assessments),
        "garbled_verdicts": mean(assessment["garbled"] for assessment in assessments),
        "endings": dict(Counter(record["ending"] for record in records)),
        **{name: mean(getattr(u, name) for u in applied_updates) for name in UPDATE_METRICS},
        "nonfinite_updates": len(updates) - len(applied_updates),
    }


def format_step(row: Record) -> str:
    return (
        f"step {row['step']:4}  accuracy {row['first_accuracy']:.2f} first, "
        f"{row['final_accuracy']:.2f} final  reward {row['reward']:5.2f}  "
        f"signal {row['groups_with_signal']:4.0%}  searches {row['searches']:.1f}  "
        f"revised {row['revised']:4.0%}"
    )


def format_teacher_step(row: Record) -> str:
    loss = "" if row["loss"] is None else f"  loss {row['loss']:.3f}"
    return f"step {row['step']:4}  the teacher demonstrated {len(row['questions'])} questions{loss}"
