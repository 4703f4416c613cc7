"""The faults. Each takes the rig and a generator, and returns its evidence, or None if it cannot show that it fired."""

import os
import re
import signal
import time

from faulty_s3 import and_then, cutting_the_answer, failing, flipped, losing_the_answer, never_answering, torn
from servers import eventually, has_ended, kill_all_of

_LOST = r"left .* undone|starts again"
# Heartbeats are left out, since nothing waits for them.
_TRAINING = r"/(blocks|log)\b"


def _hit_in_a_step(rig, sent):
    since = len(rig.said)
    rig.trap.bait()
    pid = rig.trap.caught(unless=lambda: not rig.is_running)
    if pid and sent:
        os.kill(pid, sent)
    has_fired = pid and rig.hears(_LOST, since) and eventually(lambda: has_ended(pid))
    rig.trap.let_go()
    return has_fired and f"process {pid} is gone, and the flow said so"


def kill_a_worker(rig, random):
    return _hit_in_a_step(rig, signal.SIGKILL)


def stop_a_worker(rig, random):
    return _hit_in_a_step(rig, signal.SIGSTOP)


def hang_a_worker(rig, random):
    return _hit_in_a_step(rig, None)


def change_the_worker_count(rig, random):
    before = len(rig.workers)
    rig.trap.bait()
    rig.trap.caught(unless=lambda: not rig.is_running)
    if before == 1 or (before == 2 and random.random() < 0.5):
        rig.workers.append(rig.worker(rig.address))
    else:
        # As when a spot machine is taken: with its nanny, so that it does not come back.
        kill_all_of(rig.workers.pop(random.randrange(before)))
    has_changed = rig.sees(lambda: rig.count_workers() == len(rig.workers))
    rig.trap.let_go()
    return has_changed and rig.is_running and f"from {before} to {len(rig.workers)}"


def kill_the_flow(rig, random):
    """Just after some write has reached the store."""
    flow = rig.flow
    rig.proxy.on(f"^PUT .*{_TRAINING}", and_then(lambda _: None), times=random.randrange(12))
    rule = rig.proxy.on(f"^PUT .*{_TRAINING}", and_then(lambda _: flow.kill()))
    if flow.wait(240) != -signal.SIGKILL:
        return None
    rig.restart_flow()
    return f"after {_file_of(rule)}"


def kill_the_scheduler(rig, random):
    since = len(rig.said)
    time.sleep(random.random())
    kill_all_of(rig.dask)
    rig.start_cluster(len(rig.workers))
    return rig.hears("scheduler", since) and "the flow reported it"


def restart_prefect(rig, random):
    """The run may go on, or fail and be resumed."""
    was_running = rig.is_running
    kill_all_of(rig.prefect)
    rig.await_round()
    rig.start_prefect()
    if has_failed := bool(rig.flow.poll()):
        rig.restart_flow()
    return was_running and ("the same command resumed" if has_failed else "the run went on")


def _through_the_proxy(rig, pattern, action, times=1):
    rule = rig.proxy.on(pattern, action, times)
    return rig.sees(lambda: len(rule.fired) == times) and f"{times} from {_file_of(rule)}"


def fail_requests(rig, random):
    error = random.choice([(500, "InternalError"), (503, "ServiceUnavailable"), (503, "SlowDown")])
    return _through_the_proxy(rig, _TRAINING, failing(*error), random.randint(1, 8))


def time_a_request_out(rig, random):
    return _through_the_proxy(rig, f"^{random.choice(['GET', 'PUT'])} .*{_TRAINING}", never_answering)


def lose_the_answer_to_a_commit(rig, random):
    return _through_the_proxy(rig, r"^PUT .*/log/", losing_the_answer)


def cut_a_download(rig, random):
    return _through_the_proxy(rig, r"^GET .*-weights-", cutting_the_answer)


def _spoil(rig, random, change):
    """It has fired once the flow has named the block."""
    since, role = len(rig.said), random.choice(["weights", "optimizer|gradient"])
    spoil = and_then(lambda path: rig.s3.pipe_file(path, change(rig.s3.cat_file(path))))
    rule = rig.proxy.on(f"^PUT .*/blocks/.*({role})", spoil)
    return rig.sees(lambda: rule.fired) and rig.hears(re.escape(_file_of(rule)), since) and _file_of(rule)


def tear_a_block(rig, random):
    return _spoil(rig, random, torn)


def flip_a_bit_in_a_block(rig, random):
    return _spoil(rig, random, flipped)


def _file_of(rule):
    return rule.fired[0].partition("&")[0].rstrip("/").rpartition("/")[2]


FAULTS = [
    kill_a_worker,
    stop_a_worker,
    hang_a_worker,
    change_the_worker_count,
    kill_the_flow,
    kill_the_scheduler,
    restart_prefect,
    fail_requests,
    time_a_request_out,
    lose_the_answer_to_a_commit,
    cut_a_download,
    tear_a_block,
    flip_a_bit_in_a_block,
]
