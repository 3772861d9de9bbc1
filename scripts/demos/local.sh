# shellcheck shell=bash
# Trains on four processes of this machine, and kills one of them during training.
. scripts/lib/training.sh

build_preset release shoal_command logistic_regression
train_and_kill_member build/release/bin/shoal run
