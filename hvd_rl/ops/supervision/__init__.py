"""`hvd-rl supervise`: runs a launcher on behalf of an orchestrator, or starts it again by itself.

attempt.py      follows one start of the command, and stops its ranks with a checkpoint
restarts.py     decides whether, when and on which hosts the command starts again
live_hosts.py   runs `--hosts-command`
job_output.py   reads from a job's messages how it began and ended
"""
