#!/usr/bin/env bash
# Trains CartPole on two ranks, in a new folder under runs/. Arguments go to `hvd-rl train`.
extras=""
if nvidia-smi -L 2>/dev/null | grep -q "^GPU"; then extras=gpu; fi
source "$(dirname "$0")/setup.sh" "$extras"
exec horovodrun -np 2 hvd-rl train cartpole --run "runs/demo-$(date +%Y%m%d-%H%M%S)" "$@"
