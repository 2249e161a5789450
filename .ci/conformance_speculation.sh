#!/bin/sh
# Every checkpoint with ngram, and with mtp or dspark where it has such a drafter, at 1 and 4 drafts.
# Usage: .ci/conformance_speculation.sh CHECK_SCRIPT CHECKPOINT...
# Backing off is disabled, since random weights would otherwise soon get no drafts to verify.
check=$1
shift
status=0
for checkpoint in "$@"; do
    methods=ngram
    grep -q '"num_nextn_predict_layers": *[1-9]' "$checkpoint/config.json" && methods="ngram mtp"
    grep -q '"dspark_block_size"' "$checkpoint/config.json" && methods="ngram dspark"
    for method in $methods; do
        for drafts in 1 4; do
            printf '%s, %s drafts: ' "$method" "$drafts"
            keys="\"method\": \"$method\", \"num_speculative_tokens\": $drafts, \"prompt_lookup_min\": 1, \"back_off\": false"
            python "$check" "$checkpoint" --options "{\"speculative_config\": {$keys}}" || status=1
        done
    done
done
exit $status
