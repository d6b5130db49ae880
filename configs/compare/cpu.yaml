# What `lightning compare` measures by default. It suits two CPU cores.
base: scale/tiny
set: {sample_tokens: 0}
seeds: [0, 1, 2]
looks: [5, 8]
match: {params: non_embedding, vary: ffn_width}
tune: {factors: [1, 2, 4]}
evaluate: {tasks: [position]}
recall: {tune: false}
synthetic: {tasks: [parity, s3]}
bench: {contexts: [128, 512, 2048], repeats: 3}
