# The SES paper's Figure 5. For the test ranks of Tree of Thoughts, set the game24 option `source`
# to its 24.csv. To read GSM8K from a folder and not from the Hub, set that task's `source`.
title: SE-CoT beyond Gridworld
tasks:
  game24: {}
  gsm8k: {}
  prontoqa: {}
sft: {config: configs/sft/llama-3-8b.yaml}
grpo: {config: configs/grpo/llama-3-8b.yaml, max_completion_length: 1024, no_signal_steps: 0}
methods:
  zero-shot: {from: base}
  direct: {data: {trace: direct}}
  cot: {data: {trace: cot}}
  se-cot: {tasks: [game24, prontoqa], data: {trace: se-cot}}
  bootstrapped se-cot: {data: {trace: se-cot, proposer: meta-llama/Meta-Llama-3-8B-Instruct}}
  grpo: {from: base, grpo: {}}
  tot: {from: base, eval: {method: tot}}
cluster:
  gpus: 8
  cpus: 32
  memory: 250G
  time: "12:00:00"
  accelerate: configs/accelerate/fsdp2.yaml
  data: {cpus: 16, memory: 32G}
  eval: {cpus: 8, memory: 64G}
  report: {cpus: 1, memory: 16G}

scales:
  40gb:
    grpo: {config: configs/grpo/llama-3-8b-40gb.yaml}
    cluster: {gpu_gib: 40}
  small:
    tasks:
      game24: {task_options: {prompt: compact}, data: {count: 1200}}
      gsm8k: {data: {count: 1200}}
      prontoqa: {task_options: {train_hops: 2, test_hops: 4}, data: {count: 2400}}
    sft: {config: configs/sft/tiny.yaml, max_steps: 400, candidates: 1}
    eval: {count: 50, max_new_tokens: 1000}
    methods:
      zero-shot: null
      grpo: null
      bootstrapped se-cot:
        tasks: [gsm8k]
        data: {proposer: HuggingFaceTB/SmolLM2-135M-Instruct, count: 8, step_tokens: 48}
        sft: {max_steps: 60}
      tot: {from: cot, eval: {tot: {max_depth: 10, step_tokens: 48, breadth: 3, proposals: 3}}}
    cluster: null
    jobs: 2
