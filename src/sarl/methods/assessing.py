"""The base class of methods that assess their answers: inference, and training diagnostics."""

from collections.abc import Mapping

from sarl.agent.loop import Rollout
from sarl.config.settings import Settings
from sarl.methods.assessor import VERDICTS, VerdictSettings
from sarl.methods.base import Method


class AssessingMethod(Method):
    settings: VerdictSettings

    async def infer(self, rollout: Rollout) -> None:
        """Search and answer with no assessment, unless `assess_at_inference` is set."""
        await (self.explore if self.settings.assess_at_inference else super().infer)(rollout)

    @property
    def returns_first_answer(self) -> bool:
        return type(self).infer is AssessingMethod.infer and not self.settings.assess_at_inference

    @property
    def uses_default_loop(self) -> bool:
        return self.returns_first_answer and self._has_default_actions()

    @classmethod
    def diagnose(cls, metrics: Mapping[str, float], settings: Settings) -> dict[str, str]:
        values = dict(cls.settings_class.from_settings(settings))
        warnings = {}
        if metrics["assessments"] and not 0.01 < metrics["complete_verdicts"] < 0.99:
            if metrics["garbled_verdicts"] > 0.5:
                advice = 'Most verdicts are garbled: try `mode = "guided"`.'
            elif cls.drafts_answers:
                advice = "Try a lower `learning_rate` or `momentum`."
            elif values.get("train_assessments"):
                advice = "Try `train_assessments = false`."
            else:
                advice = "Try a lower `learning_rate`, or other `assessor_examples`."
            verdict = VERDICTS[metrics["complete_verdicts"] < 0.5]
            warnings["verdict"] = f"The verdict is always {verdict}, so it has no signal. {advice}"
        breaks, repairs = round(metrics["break_count"]), round(metrics["repair_count"])
        # The margin is two standard deviations of a fair coin. A wrong draft after a correct one
        # is harmless, since the best draft is credited.
        if breaks - repairs > 2 * (breaks + repairs) ** 0.5 and not cls.drafts_answers:
            advice = (
                'Try `credit = "split"`, so that a correct first answer is not penalized.'
                if values.get("credit") == "episode"
                else 'If this persists, try a stronger `model`, or the cheaper `method = "grpo"`.'
            )
            warnings["revisions"] = (
                f"Revisions broke {breaks} answers and repaired {repairs}. {advice}"
            )
        return warnings
