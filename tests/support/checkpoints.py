"""Small random checkpoints, with transformers as their oracle."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from latentserve import LLM, SamplingParams

VOCAB = 256
SMALL = {"vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 96}
SMALL |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}


@dataclass
class Checkpoint:
    folder: Path
    oracle: transformers.PreTrainedModel

    def llm(self, **options):
        """In float32, on the CPU, unless told otherwise."""
        defaults = {"dtype": "float32", "device": "cpu", "skip_tokenizer_init": True, "max_model_len": 512}
        return LLM(str(self.folder), **defaults | {"max_num_seqs": 8, "num_gpu_blocks_override": 64} | options)

    @torch.no_grad()
    def logprobs(self, tokens):
        """[len(tokens), vocabulary], from one uncached, unbatched pass."""
        tokens = torch.tensor([tokens], device=self.oracle.device)
        return self.oracle(tokens, use_cache=False).logits[0].float().log_softmax(-1).cpu()

    def assert_matches(self, results, tolerance=1e-3):
        """Greedy results of `generate`: the same tokens, and the same log-probabilities."""
        for result in results:
            prompt, output = list(result.prompt_token_ids), list(result.outputs[0].token_ids)
            expected = self.logprobs(prompt + output)
            assert output == expected[len(prompt) - 1 : -1].argmax(-1).tolist()
            assert errors(result, expected).max() <= tolerance


def errors(result, expected):
    """How far each reported log-probability is from the expected one."""
    tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
    reported = [*(result.prompt_logprobs or [None] * len(result.prompt_token_ids)), *result.outputs[0].logprobs]
    pairs = enumerate(zip(tokens, reported, strict=True))
    return torch.tensor([abs(got[token].logprob - expected[i - 1, token]) for i, (token, got) in pairs if got])


def generate(llm, prompts, max_tokens=6, **params):
    params = SamplingParams(**{"temperature": 0, "ignore_eos": True, "logprobs": 0} | params, max_tokens=max_tokens)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def random_prompts(*lengths, vocab=VOCAB):
    return [torch.randint(vocab, (length,)).tolist() for length in lengths]


def random_oracle(config, device="cpu"):
    keys = {key: value for key, value in json.loads(json.dumps(config)).items() if key != "model_type"}
    model_type = {"kimi_k2": "deepseek_v3"}.get(config["model_type"], config["model_type"])
    with torch.device(device):
        oracle = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(model_type, **keys), dtype=torch.float32
        )
    return randomised(oracle)


def randomised(oracle):
    """Every parameter is random, norms and biases too, so that a term left out changes the result."""
    for name, tensor in oracle.state_dict().items():
        if "norm.weight" in name:
            tensor.normal_(1, 0.2)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.1 if tensor.dim() == 1 else 1 if "embed" in name else tensor.shape[-1] ** -0.5)
    return oracle.eval()


def write_checkpoint(folder, config, published=True):
    """`published` keeps the config as given; otherwise it is the one that transformers saves."""
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        oracle = random_oracle(config)
    oracle.save_pretrained(folder, max_shard_size="300KB")
    if published:
        (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(folder, oracle)
