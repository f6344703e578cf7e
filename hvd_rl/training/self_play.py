"""The earlier copies of its policy that a run plays against."""

from hvd_rl.config.settings import Config
from hvd_rl.networks.network import Network
from hvd_rl.runs.snapshot_arrays import Snapshots
from hvd_rl.specs.randomness import uniform


class SnapshotPool:
    """It is the same on all learners, and stays empty in a run without self-play."""

    def __init__(self, config: Config, policy: Network) -> None:
        self._settings = config.self_play
        self._seed = config.seed
        self._policy = policy
        self.snapshots: Snapshots = {}

    def opponent_in(self, steps: range) -> Snapshots:
        """Takes a snapshot if one is due. Returns the one that plays in the round of these steps, if there is any."""
        settings = self._settings
        if not (settings.snapshots and steps):
            return {}
        period = settings.every_env_steps
        if steps.start // period > max(self.snapshots, default=0) // period:
            kept = [*self.snapshots.items(), (steps.start, self._policy.state_dict())]
            self.snapshots = dict(kept[-settings.snapshots :])
        if not self.snapshots:
            return {}
        (draw,) = uniform(self._seed, "snapshot", steps.start)
        step = list(self.snapshots)[int(draw * len(self.snapshots))]
        return {step: self.snapshots[step]}
