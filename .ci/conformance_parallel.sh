#!/bin/bash
# Runs a conformance check under every layout, one case at a time, in float32 on CPU processes.
# Usage: .ci/conformance_parallel.sh CHECK CHECKPOINTS [PART PARTS]
# CHECK is the checking script, and CHECKPOINTS has a folder for each family. PART of PARTS, from 0, runs a share.
check=$1 checkpoints=$2 part=${3:-0} parts=${4:-1} count=0 failed=0
tensor='"tensor_parallel_size": 2'
pipeline='"pipeline_parallel_size": 2'
data='"data_parallel_size": 2, "enable_expert_parallel": true'

run() {
    ((count++ % parts == part)) || return 0
    result=$(python "$check" "$checkpoints/$1" --options "{\"device\": \"cpu\", $2}" 2>&1) || failed=1
    echo "$result  {$2}"
}

drafts() {
    echo "\"speculative_config\": {\"method\": \"$1\", \"num_speculative_tokens\": $2}"
}

run deepseek-v3 "$tensor, $pipeline"
run deepseek-v3 "$tensor, $pipeline, $(drafts mtp 2)"
for layout in "$tensor" "$pipeline" "$data"; do
    run glm-4.7-flash "$layout, $(drafts mtp 4)"
    run deepseek-v4-flash "$layout, $(drafts mtp 1)"
    run kimi-linear-48b "$layout, $(drafts ngram 4)"
done
for family in deepseek-v2-lite deepseek-v2 deepseek-v3 deepseek-v3.2 deepseek-v4-flash glm-4.7-flash glm-5 kimi-k2 kimi-linear-48b \
    deepseek-v4.1-flash kimi-k3 kimi-k3.1; do
    for layout in "$tensor" "$pipeline" "$data"; do
        run "$family" "$layout"
    done
done
exit $failed
