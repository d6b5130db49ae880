# Every experiment on Llama-3.2-1B and 3B and all four sets, after Luo et al. (arXiv 2601.07422).
#
# The models are gated: accept their licence on the hub, and run `hf auth login`.
models: [meta-llama/Llama-3.2-1B, meta-llama/Llama-3.2-3B]
data: [popqa, triviaqa, hotpotqa, nq]
limit: 3000
experiments: all
