"""One launch of a training job: its claim, loops, saves, restores and preemption handling."""
