"""Jobs in which some ranks only act.

The learners run a job as if they were all of it, with no envs. Wherever that job needs envs, the first learner
broadcasts an *order*, and all ranks then run that order's collectives together. An acting rank does nothing else, so
it knows nothing of schedules, replay or the run folder.

    layout.py         divides a job's ranks, and its envs among them
    learner_side.py   stands in for `Envs` and `Acting` on a learner
    acting_side.py    an acting rank's loop over the orders
    messages.py       orders, weights and rows as bytes
"""
