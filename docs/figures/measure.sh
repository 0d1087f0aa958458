#!/usr/bin/env bash
# Runs every GPU benchmark of docs/performance.md, and leaves each one's JSON and text in a folder.
set -uo pipefail
folder=${1:?usage: measure.sh FOLDER}
mkdir -p "$folder"
status=0

run() {
  echo "== mxfour bench ${*:2}"
  python -m mxfour bench "${@:2}" --json "$folder/$1.json" 2>&1 | tee "$folder/$1.txt" || status=1
}

# torch.compile takes one to three minutes for each case of mhc's peer, so all of them fill a cache
# at once. What they tuned while they shared the card is dropped, or the peer might be slower.
compile_mhc_peers() {
  echo "== compiling the peers of mhc"
  printf '%s\n' "--shapes deepseek-"{v4-flash,v4.1-flash,v4-pro}" --tokens "{1,8192} |
    xargs -P 6 -L 1 python -m mxfour bench mhc > /dev/null
  find "$TORCHINDUCTOR_CACHE_DIR" -name '*.best_config' -delete
}

run experts moe --backward
run experts-sm80 moe --shapes gpt-oss-20b --kernels sm80 --no-peers
run experts-skewed moe --shapes gpt-oss-20b --skew 1 --tokens 4 64 256 1024 4096
run decoding model --shapes gpt-oss-20b gpt-oss-120b --tokens 512 4096
run decoding-long model --no-peers --tokens 32768
run decoding-batches model --no-peers --batches 8 64
run engine engine
run engine-qwen3 engine --shapes qwen3-30b-a3b --cases stream
run drafts draft
run drafts-sm80 draft --shapes deepseek-v4.1-drafter --kernels sm80
run serving serve
run dense dense
run training train --shapes gpt-oss-20b --max-memory 15 23
run training-experts train --shapes gpt-oss-20b --no-peers --expert-ranks 8 --max-memory 17
run training-120b train --shapes gpt-oss-120b --no-peers --expert-ranks 0 --max-memory 63 100
run training-long train --shapes gpt-oss-20b --no-peers --expert-ranks 0 --tokens 32768 131072 --max-memory 24
run trainers trainers
v4=(--shapes deepseek-v4-flash-160-experts)
run v4-streams engine "${v4[@]}" --cases context --tokens 512 65536
run v4-batches engine "${v4[@]}" --cases many prompt attention --batches 64 --tokens 16384
run v4-training train "${v4[@]}" --no-peers --expert-ranks 0

TORCHINDUCTOR_CACHE_DIR=$(mktemp -d) || exit
export TORCHINDUCTOR_CACHE_DIR
trap 'rm -rf "$TORCHINDUCTOR_CACHE_DIR"' EXIT
compile_mhc_peers
run mhc mhc
exit $status
