"""Off-policy evaluation: judges policies on a log, with no env.

The *behaviour policy* is the one that wrote the log, and a policy's *lift* is its return minus that one's.

There are two ways in:

    evaluation.py           `hvd-rl evaluate --dataset`: loads the log, judges saved runs, adds caveats
    policy_selection.py     during offline training: picks the checkpoint and the behaviour weight to keep

Both turn the log into plain arrays, so that the estimators know nothing of runs, datasets or agents:

    log_view.py             a policy's features and actions at the log's states
    logged_steps.py         whole episodes as arrays

The estimators:

    fitted_q.py             one fit of fitted Q evaluation (FQE), for several policies at once
    small_network.py        the MLP that FQE fits, and its optimizer
    bootstrap.py            FQE on resampled episodes, and intervals from bootstrap samples
    importance_sampling.py  plain, self-normalised and doubly robust, for a log with propensities

From estimates to an answer:

    verdict.py              which estimator to trust, and the rules for `better`, `worse` and `unknown`
    verdict_text.py         a verdict or a ranking, as the terminal shows it
    estimates_file.py       the verdicts that a run folder keeps for `hvd-rl report`
"""
