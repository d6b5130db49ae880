# What `lightning compare` measures on one GPU, with models of 51M parameters.
base: scale/50m
set: {sample_tokens: 0}
seeds: [0, 1, 2]
looks: [5, 8]
match: {params: non_embedding, vary: ffn_width}
tune: {factors: [0.5, 1, 2]}
# With attnlab[harness] installed, add tasks such as lambada_openai, hellaswag, piqa and arc_easy.
evaluate: {tasks: [position]}
recall:
  base: recall/mixed
  set:
    data: {pairs: [[2, 8, 32, 128]], vocab_size: 512, batch_size: 64, curriculum_steps: 500}
    model.shape: {width: 128, heads: 8}
    trainer.max_steps: 4000
  tune: {factors: [0.5, 1, 2], extend: 1}
synthetic: {tasks: [parity, s3]}
bench: {contexts: [1024, 4096, 16384], decode_batch: 16, repeats: 5}
