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
_NEW_WEIGHTS = r"^PUT .*/blocks/(\d+)-model-weights"
# Unless the optimizer is partitioned, only the first replica's state is stored.
_READ_PARTITION = r"^GET .*/blocks/(\d+)-optimizer-[1-9]"
_WROTE_PARTITION = r"^PUT .*/blocks/(\d+)-optimizer-[1-9]"
_READ_ANY_STATE = r"^GET .*/blocks/(\d+)-optimizer-"
_STREAMED_FILE = r"^GET .*/data/\d+/\d+\.npy"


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


def lose_a_resident_state(rig, random):
    """All workers die between two writes of the state, so it can only come from a replay."""
    if not rig.keeps_states or not rig.sees(lambda: _unwritten(rig) >= 2):
        return None
    since = len(rig.said)
    rig.trap.bait()
    if not rig.trap.caught(unless=lambda: not rig.is_running):
        return None
    seen = len(rig.proxy.seen)
    open_round = max(_rounds_in(rig.requests, _NEW_WEIGHTS))
    _kill_every_worker(rig)

    def replayed():
        read = _rounds_in(rig.proxy.seen[seen:], r"^GET .*/blocks/(\d+)-model-weights")
        return [each for each in read if each < open_round]

    return rig.hears(_LOST, since) and rig.sees(replayed) and f"replayed from the weights of round {replayed()[0]}"


def _kill_every_worker(rig):
    for pid in rig.worker_pids():
        os.kill(pid, signal.SIGKILL)
    rig.trap.let_go()


def kill_during_a_background_write(rig, random):
    """Kill the workers while they write a state, which never reaches the store."""
    since = len(rig.said)
    killed = []

    def kill_the_writers(exchange):
        killed.extend(pids)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        exchange.close_connection = True

    if not rig.keeps_states or not rig.sees(lambda: _unwritten(rig) >= 3):
        return None
    pids = rig.worker_pids()
    rule = rig.proxy.on(r"^PUT .*/blocks/\d+-optimizer-\d", kill_the_writers)
    return rig.sees(lambda: killed) and rig.hears(_LOST, since) and f"before {_file_of(rule)} arrived"


def _unwritten(rig):
    """Count the rounds since any replica's state was written."""
    lines = rig.requests
    last = max((place for place, line in enumerate(lines) if re.search(r"^PUT .*-optimizer-", line)), default=0)
    return len(_rounds_in(lines[last:], _NEW_WEIGHTS))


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


def resize_a_partitioned_optimizer(rig, random):
    """Change the worker count. It has fired once a partition was read, and a round has run on the new count."""
    seen = len(rig.proxy.seen)
    change = change_the_worker_count(rig, random)

    def has_moved():
        # Which partition moves depends on the workers' ports, and it may be the first.
        since = rig.proxy.seen[seen:]
        was_read = _rounds_in(since, _READ_ANY_STATE) and _rounds_in(since, _WROTE_PARTITION)
        return was_read and rig.last_rounds_workers() == len(rig.workers)

    return change and rig.sees(has_moved) and f"{change}, and a partition moved"


def kill_the_workers_after_a_patch(rig, random):
    """Kill all workers while the checkpoint has a patch. It has fired once a state was put together again."""
    while True:
        rig.trap.bait()
        if not rig.trap.caught(unless=lambda: not rig.is_running):
            return None
        if "-patch-" in [line for line in rig.requests if re.search(_NEW_WEIGHTS, line)][-1]:
            break
        rig.trap.let_go()
        rig.await_round()
    since = len(rig.said)
    seen = len(rig.proxy.seen)
    _kill_every_worker(rig)

    def rounds_read():
        return _rounds_in(rig.proxy.seen[seen:], _READ_PARTITION)

    has_fired = rig.hears(_LOST, since) and rig.sees(lambda: len(rounds_read()) > 1)
    return has_fired and f"the state was read from the blocks of rounds {rounds_read()}"


def _rounds_in(requests, pattern):
    """List the rounds of the blocks that these requests name. The pattern's first group is the round."""
    matches = (re.search(pattern, line) for line in requests)
    return sorted({int(found[1]) for found in matches if found})


def kill_the_flow(rig, random):
    """Kill the flow just after some write has reached the store."""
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
    """Kill Prefect's server and start it again. The run may go on, or fail and be resumed."""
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
    return _through_the_proxy(rig, r"^GET .*-(weights|change)-", cutting_the_answer)


def fail_streamed_files(rig, random):
    return _through_the_proxy(rig, _STREAMED_FILE, failing(503, "SlowDown"), random.randint(1, 8))


def cut_a_streamed_file(rig, random):
    return _through_the_proxy(rig, _STREAMED_FILE, cutting_the_answer)


def _spoil(rig, random, change):
    """Change a block just after it is written. It has fired once the flow has named the block."""
    # With topk no worker reads the whole weights, and allreduce stores no gradients.
    roles = ["gradient"] if rig.parallel.get("compression") == "topk" else ["weights", "weights|gradient"]
    since = len(rig.said)
    role = random.choice(roles)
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
    lose_a_resident_state,
    kill_during_a_background_write,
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
FAULTS_OF_A_SPARSE_TABLE = (resize_a_partitioned_optimizer, kill_the_workers_after_a_patch)
FAULTS_OF_A_STREAM = (fail_streamed_files, cut_a_streamed_file)
