# Knockout on SmolLM2-135M and all four sets. Small enough for a CPU.
models: [HuggingFaceTB/SmolLM2-135M]
limit: 800
