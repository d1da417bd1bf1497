from collections import deque

from hypothesis import example, given, settings
from hypothesis import strategies as st

from parallel.schedule import Action, Pass, passes, program


def finishes_when_every_transfer_blocks(programs):
    """A send and its receive happen together, once both are next in their stage's program."""
    queues = [deque(actions) for actions in programs]
    moved = True
    while moved:
        moved = False
        for stage, queue in enumerate(queues):
            after = queues[(stage + 1) % len(queues)]
            if queue and queue[0].verb == "compute":
                queue.popleft()
                moved = True
            elif queue and queue[0].verb == "send" and after and after[0] == Action("receive", queue[0].work):
                queue.popleft(), after.popleft()
                moved = True
    return not any(queues)


@settings(max_examples=300)
@given(stages=st.integers(2, 8), patches=st.integers(1, 33), steps=st.integers(1, 6), exact=st.integers(1, 6))
@example(stages=4, patches=2, steps=5, exact=1)
@example(stages=4, patches=4, steps=5, exact=1)
@example(stages=2, patches=16, steps=5, exact=1)
def test_no_order_of_transfers_can_deadlock(stages, patches, steps, exact):
    work = passes(steps, exact, patches)
    programs = [program(stage, stages, work) for stage in range(stages)]
    assert finishes_when_every_transfer_blocks(programs)
    for actions in programs:
        assert [action.work for action in actions if action.verb == "compute"] == work


def test_the_simulation_sees_a_deadlock():
    one = Pass(0, None)
    both_send_first = [Action("send", one), Action("receive", one)]
    assert not finishes_when_every_transfer_blocks([both_send_first, both_send_first])


def test_the_pipeline_is_not_drained_between_steps():
    first = program(0, 4, passes(steps=4, exact_steps=1, patches=4))
    assert first.index(Action("compute", Pass(2, 0))) < first.index(Action("receive", Pass(1, 1)))
