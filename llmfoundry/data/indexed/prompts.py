"""The loader of a run that samples its replies. It hands out each batch of prompts once for each update."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from llmfoundry.config.duration import Clock, Duration
from llmfoundry.data.batch.steps import LoaderState, Step
from llmfoundry.data.indexed.loader import IndexedLoader


@dataclass(frozen=True, kw_only=True)
class PromptLoader(IndexedLoader):
    """`steps_per_epoch` counts the batches. A prompt counts as an example only in the first update of its batch."""

    updates: int
    replies: int
    reply_tokens: int
    """The most that a reply may have. The counts of tokens are upper bounds, since it may end sooner."""

    def steps(self, states: Sequence[LoaderState] = ()) -> Iterator[Step]:
        done = states[0]["steps"] if states else 0
        for step in super().steps([{"steps": done // self.updates}]):
            for iteration in range(done % self.updates, self.updates):
                done += 1
                again = {id(each): replace(each, is_continuation=iteration > 0) for each in step.global_batch}
                yield replace(
                    step,
                    examples=[again[id(each)] for each in step.examples],
                    global_batch=[*again.values()],
                    state={"steps": done},
                    done=done,
                    per_epoch=step.per_epoch * self.updates,
                    iteration=iteration,
                )

    def clock_after(self, duration: Duration) -> Clock:
        if duration.unit == "ba":
            steps = int(duration.value)
            prompts = super().clock_after(Duration(math.ceil(steps / self.updates), "ba"))
        else:
            prompts = super().clock_after(duration)
            # A number of prompts is reached with the first update of a batch, and an epoch ends with the last.
            steps = prompts.steps * self.updates - (self.updates - 1) * (duration.unit == "sp")
        copies, epochs = self.updates * self.replies, steps / (self.updates * self.steps_per_epoch)
        sampled = prompts.examples * self.reply_tokens
        return Clock(steps, epochs, prompts.examples, copies * (prompts.tokens + sampled), copies * sampled)
