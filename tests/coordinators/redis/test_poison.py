from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from worker.coordinators.redis.poison import is_poison, max_deaths_to_claim, must_run_alone


@dataclass(eq=False)
class Job:
    kills: bool
    deaths: int = 0
    strikes: int = 0


@given(kills=st.lists(st.booleans(), max_size=40), slots=st.integers(1, 32), draw=st.randoms())
def test_every_killer_is_convicted_within_six_deaths_and_no_other_job(kills, slots, draw):
    """The worst case for the innocent: workers fill up in any order, and die before anything ends."""
    waiting = [Job(each) for each in kills]
    while waiting:
        draw.shuffle(waiting)
        held = []
        for job in list(waiting):
            most = max_deaths_to_claim([other.deaths for other in held])
            if most is None or job.deaths > most or len(held) == slots:
                continue
            if is_poison(job.deaths, job.strikes):
                assert job.kills
                waiting.remove(job)
            elif not (held and must_run_alone(job.deaths)):
                held.append(job)
        for job in held:
            if any(other.kills for other in held):
                job.deaths, job.strikes = job.deaths + 1, job.strikes + (len(held) == 1)
                assert job.deaths <= 6
            else:
                waiting.remove(job)


def test_one_death_restricts_nothing():
    assert max_deaths_to_claim([0, 1] * 100) == max_deaths_to_claim([])
