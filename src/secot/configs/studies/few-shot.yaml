# The SES paper's Figure 4b. We take Llama 3.1, since four worked searches outgrow the 8,192 tokens
# of Llama 3. The paper's closed models can be graded with `secot score`.
title: Can SE-CoT be prompted?
tasks:
  gridworld:
    tests:
      corners: {}
      anywhere: {task_options: {family: anywhere}}
      loops: {task_options: {family: loops}}
models: {llama: {path: meta-llama/Llama-3.1-70B-Instruct}}
eval:
  sizes: {test: 500}
  vllm_args: {tensor_parallel_size: 8, max_model_len: 49152}
methods:
  0-shot: {from: base}
  cot 1-shot: {from: base, eval: {trace: cot, shots: 1}}
  cot 2-shot: {from: base, eval: {trace: cot, shots: 2}}
  cot 4-shot: {from: base, eval: {trace: cot, shots: 4}}
  se-cot 1-shot: {from: base, eval: {trace: se-cot, shots: 1}}
  se-cot 2-shot: {from: base, eval: {trace: se-cot, shots: 2}}
  se-cot 4-shot: {from: base, eval: {trace: se-cot, shots: 4}}
cluster: {cpus: 32, memory: 500G, eval: {gpus: 8}, report: {cpus: 1, memory: 16G}}

scales:
  small:
    tasks: {gridworld: {task_options: {train_size: 3, test_size: 4}}}
    models: {llama: null, smollm2: {path: HuggingFaceTB/SmolLM2-135M-Instruct}}
    eval: {sizes: {test: 4}, max_new_tokens: 800, vllm_args: null}
    cluster: null
    jobs: 2
