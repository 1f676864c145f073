"""A taskset of verifiers that needs no download: the model spells a word backwards."""

# mypy: disable-error-code="misc, untyped-decorator"
import verifiers.v1 as vf

__all__ = ["BackwardsTaskset"]

WORDS = ["apple", "river", "stone", "cloud", "tiger", "lemon", "piano", "chair", "bread", "night"]


class Word(vf.TaskData):
    answer: str


class BackwardsTask(vf.Task[Word]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(trace.last_reply.lower().strip(".") == self.data.answer)


class BackwardsTaskset(vf.Taskset[BackwardsTask, vf.TasksetConfig]):
    def load(self) -> list[BackwardsTask]:
        prompt = "Spell '{}' backwards. Reply with that word only."
        words = [Word(name=word, prompt=prompt.format(word), answer=word[::-1]) for word in WORDS]
        return [BackwardsTask(word, self.config.task) for word in words]
