#!/usr/bin/env bash
# Installs the wheel as a user does, with the newest of everything but torch, whose pinned version has a CPU build.
# Usage: .ci/plain_install.sh FOLDER, which becomes the virtual environment.
set -euo pipefail
home=$(realpath -m "$1")
cd "$(dirname "$0")/.."
unset PYTHONPATH
"${PYTHON:-python3}" -m venv --clear "$home"
export PATH=$home/bin:$PATH OMP_NUM_THREADS=1

pip wheel --quiet --no-deps --wheel-dir "$home/dist" .
pip install --quiet --no-compile "$home"/dist/*.whl "$(grep '^torch==' constraints.txt)"
pip list --format freeze | grep -iE '^(torch|triton|tokenizers|huggingface.hub)==' | xargs

# Before any test tool is installed, which could stand in for a dependency that we fail to declare.
python - <<'END'
from latentserve import LLM, SamplingParams

question = [{"role": "user", "content": "What is the capital of France?"}]
(result,) = LLM(max_model_len=256).chat(question, SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
assert result.outputs[0].text == "The capital of France is Paris.", result
END

# Not transformers, which would take tokenizers back to 0.x.
pip install --quiet --no-compile httpx hypothesis openai psutil pytest pytest-timeout
# The compile tests fail if a Gluon kernel gives way to the portable one.
pytest --quiet -m "" -p no:cacheprovider tests/text/test_tokenizer.py \
    tests/cli/test_install.py::test_the_default_model_answers_the_openai_client \
    'tests/ops/test_compile.py::test_deepseek_v2_lite[90]' \
    'tests/ops/test_compile.py::test_other_attention[90]' \
    'tests/ops/test_sparse_attention.py::test_scores_top_k_and_attention_compile[90]' \
    'tests/ops/test_delta_attention.py::test_compiles[90]'
