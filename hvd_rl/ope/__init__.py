"""Off-policy evaluation: judges policies on a log, with no env.

The *behaviour policy* is the one that wrote the log, and a policy's *lift* is its return minus that one's.

There are two ways in:

    evaluation.py           `hvd_rl.evaluate`: opens the runs and the baseline, and goes on to one of the next two
      log_evaluation.py       verdicts on a log, with their figures and caveats
      env_comparison.py       a policy against a baseline in an env
    policy_selection.py     during offline training: picks the checkpoint and the candidate to keep
      calibration.py          corrects the pick's Q-values

Which steps count, and what policies do there:

    judged_log.py           the unseen episodes under the present behaviour policy
    recognition.py          knows a run's episodes again
    logger_change.py        finds when the behaviour policy last changed
    baselines.py            what `--baseline` names
    periods.py              dates
    log_view.py             a network's features and actions at the log's states
    logged_steps.py         those steps as plain arrays, so that the estimators know nothing of runs or datasets

The estimators:

    estimate.py             a score for each episode, from which intervals and paired differences follow
    behaviour_model.py      what the log tends to do in each state
    coverage.py             whether the log shows a policy's actions in the states that it leads to
    fitted_q.py             fitted Q evaluation (FQE), on the functions of state_basis.py and action_basis.py
    importance_sampling.py  plain, self-normalised and doubly robust, for a log with propensities

From estimates to an answer:

    verdict.py              which estimator to trust, and the rules for `better`, `worse` and `unknown`
    verdict_text.py         a verdict or a ranking, as the terminal shows it
    estimates_file.py       the verdicts that a run folder keeps for `hvd-rl report`
"""
