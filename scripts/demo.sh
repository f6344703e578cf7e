#!/usr/bin/env bash
# Trains CartPole on two ranks, in a new folder under runs/. Arguments go to `hvd-rl train`.
source "$(dirname "$0")/setup.sh" ""
exec horovodrun -np 2 hvd-rl train cartpole --run "runs/demo-$(date +%Y%m%d-%H%M%S)" "$@"
