"""The logs that real replies leave when they are cut anywhere: by a death, a broken stream or a cancel."""

from dataclasses import dataclass

from hypothesis import strategies as st

from harness.tool_scripts import call
from tests.support.replies import MemoryJob, Script, Weather, answer, request
from worker.errors import StreamBroken
from worker.interface import Token
from worker.protocol.state import ReplyState


@dataclass(frozen=True)
class Scenario:
    passes: tuple
    """The thought and the answer of each, as lists of tokens. All but the last end in a call."""
    way: str | None = None
    """What the backend continues from."""
    continues_reasoning: bool = False
    second_try: str = "same"
    """What differs when a pass is begun again: nothing, its `thought`, or its `answer`."""
    stop: tuple = ()

    @property
    def request(self):
        return request(plugins=["weather"], stop=list(self.stop))

    def backend(self, begun, **options):
        """`begun` is the set of passes that the model has begun before, shared between backends."""

        def model(sent):
            number = sent.inputs.count("\n</tool_response>")
            thought, text = self.passes[number]
            if number in begun and not (sent.generated or sent.reasoning):
                thought = ["Or", *thought] if self.second_try == "thought" else thought
                text = [*text[:1], "!", *text[1:]] if self.second_try == "answer" else text
            begun.add(number)
            calls = [call(city="Oslo")] if number + 1 < len(self.passes) else []
            return [*(Token(text=piece, reasoning=True) for piece in thought), *text, *calls]

        return Script(model, self.way, limits={"continues_reasoning": self.continues_reasoning}, **options)


_TOKENS = st.lists(st.sampled_from(["Go", "a", "b ", "🙂", ""]), min_size=1, max_size=3)
scenarios = st.builds(
    Scenario,
    passes=st.lists(
        st.tuples(st.lists(st.sampled_from(["H", "m. "]), max_size=2), _TOKENS), min_size=1, max_size=3
    ).map(tuple),
    way=st.sampled_from([None, "text", "ids"]),
    continues_reasoning=st.booleans(),
    second_try=st.sampled_from(["answer", "thought", "same"]),
    stop=st.sampled_from([(), ("ab",)]),
)

# Two rounds, and a backend that cannot continue, so that resets come after settled text.
HARDEST = Scenario(
    ((["H"], ["Go"]), (["m. "], ["a", "b "]), (["H", "m. "], ["Go", "🙂"])), second_try="answer"
)


async def _run(job, backend):
    weather = Weather()
    weather.configure(idempotent=True)
    return (await answer(job, backend, toolbox=weather)).events


async def cut_logs(scenario):
    """Whole logs, each with its final event. The first is the undisturbed one."""
    undisturbed = scenario.backend(set())
    logs = [whole := await _run(scenario.request, undisturbed)]
    for after in range(1, len(whole)):
        # The model has begun the pass that is under way, or the next, by the time of the death.
        begun = {len(ReplyState("r1", whole[:after]).endings)}
        logs.append(await _run(MemoryJob(scenario.request, whole[:after]), scenario.backend(begun)))
    for number, (thought, text) in enumerate(scenario.passes):
        for after in range(len(thought) + len(text) + 1):
            faults = [(None, None)] * number + [(after, StreamBroken("cut"))]
            logs.append(await _run(scenario.request, scenario.backend(set(), faults=faults)))
    # A cancel can come at any event, also between a reset and the text that follows it.
    longest = max(logs, key=len)
    for after in range(len(longest)):
        logs.append([*longest[:after], ReplyState("r1", longest[:after]).success("cancelled")])
    return logs
