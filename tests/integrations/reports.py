"""What both callbacks say of a job that is preempted, resumed, and launched once more."""

import re

import cloudckpt


def assert_each_launch_is_reported(local, caplog, preempt_in_step_2, run_to_step_5):
    caplog.set_level("INFO", "cloudckpt")
    events = []
    settings = {"on_event": lambda event: events.append((event.kind, event.step))}
    preempt_in_step_2(local, settings=settings)
    for _ in range(2):
        run_to_step_5(local, settings=settings)
    assert [
        line for line in caplog.messages if re.search("Starting fresh|Resumed|finished already", line)
    ] == [
        f"Starting fresh in {local.uri}, at step 0.",
        f"Resumed {local.uri} from step 2.",
        f"{local.uri} is finished already, at step 5.",
    ]
    assert events == [
        *[("started", 0), ("saved", 2), ("preempted", 2)],
        *[("started", 2), ("saved", 5)],
        ("started", 5),
    ]
    assert [
        (each.first_step, each.last_step, each.outcome) for each in cloudckpt.status(local.uri).launches
    ] == [
        (0, 2, "preempted"),
        (2, 5, "finished"),
        (5, None, "finished"),
    ]
