"""Which failures of a collective mean that a rank is lost."""

import pytest
import tensorflow as tf

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.errors import JobError, PeerLostError
from tests.support.jobs import run_script


def raised_for(cause):
    """Returns what becomes of an error with this cause, in the frame that TensorFlow puts around it."""
    ranks = Ranks()
    ranks.size = 2
    message = (
        "Detected at node HorovodAllreduce_concat_0 defined at (most recent call last):\n"
        f'  File "/MPI/gloo/transport/loss.py", line 3\n\n{cause}\n\t [[{{{{node HorovodAllreduce_concat_0}}}}]]'
    )
    with pytest.raises((JobError, tf.errors.OpError)) as caught, ranks.naming_lost_peers():
        raise tf.errors.UnknownError(None, None, message)
    return caught.value


@pytest.mark.parametrize(
    "cause",
    [
        "[/tmp/build/third_party/gloo/gloo/transport/tcp/pair.cc:598] Connection closed by peer [192.0.2.2]:4711",
        "[/My Builds/gloo/gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 60000ms for recv operation",
        "Application timeout caused pair closure",
        "NCCL async error: remote process exited or there was a network error",
    ],
)
def test_a_broken_connection_is_a_lost_peer(cause):
    assert isinstance(raised_for(cause), PeerLostError)


def test_nccls_own_fault_is_shown_with_the_way_around_it():
    error = raised_for(
        "ncclCommInitRank failed: unhandled system error (run with NCCL_DEBUG=INFO for details)"
    )
    assert not isinstance(error, PeerLostError)
    assert str(error).startswith("ncclCommInitRank failed: unhandled system error")
    assert "install-horovod --no-nccl" in str(error)


@pytest.mark.parametrize(
    "cause",
    [
        "cudaMemcpyAsync failed: an illegal memory access was encountered",
        "[enforce fail at /tmp/gloo/gloo/transport/tcp/pair.cc:490] op.preamble.length <= op.nbytes. 8 vs 4",
        "indices[3] = 7 is not in [0, 4)",
    ],
)
def test_any_other_error_stays_as_it_is(cause):
    assert isinstance(raised_for(cause), tf.errors.OpError)


@pytest.mark.slow
def test_on_real_ranks_unequal_shapes_are_no_lost_peer_and_a_rank_that_has_left_is():
    mismatch, *after_leaving = run_script("failing_collectives.py", ranks=2)
    assert "Mismatched ALLREDUCE tensor shapes" in mismatch
    assert after_leaving == ["PeerLostError: Another rank died or stopped answering."] * 3
