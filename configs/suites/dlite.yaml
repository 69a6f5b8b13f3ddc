# DLite's prompt sets (arXiv 2610.23787), for τ and speed-up. Greedy drafting is lossless, so nothing is graded and no
# code runs. The paper's sets are those that our summary of it names. All wording is the harness's or ours.
# For a target that thinks by default, add --model.chat_template_kwargs '{enable_thinking: false}'.
lacks: the agent benchmarks, such as SWE-bench and BFCL, whose recorded turns go to `test --data.replay true`  # ours
batch_size: 1  # ours
defaults:
  chat: true  # ours
  graded: false  # ours
  shots: 0  # ours
  temperature: 0  # ours
  max_new_tokens: 2048  # ours
  limit: 128  # ours
tasks:
  gsm8k:  # paper
  mbpp_instruct:  # paper
  # The harness has none of the next three.
  livecodebench:  # paper
    source: hub:livecodebench/code_generation:test  # ours
    prompt: "Solve this problem in Python.\n\n{{ question_content }}\n\n{{ starter_code }}"  # ours
  mt_bench:  # paper. Only first turns: `test --data.replay true` plays both
    source: hub:HuggingFaceH4/mt_bench_prompts:train  # ours
    prompt: "{{ (turns if turns is defined else prompt)[0] }}"  # ours
  alpaca:  # paper
    source: hub:tatsu-lab/alpaca:train  # ours
    prompt: "{{ instruction }}{% if input %}\n\n{{ input }}{% endif %}"  # ours
  # LongBench v2. The harness ranks its choices by likelihood, which drafts nothing, so the model reasons instead.
  longbench2_multi_tasks: &longbench  # paper
    overlong: cut_middle  # ours
    config:
      output_type: generate_until  # ours
      doc_to_choice: null  # ours
      gen_prefix: Let's think step by step.  # ours
      generation_kwargs: {until: []}  # ours
  longbench2_code: *longbench  # paper
  longbench2_history_tasks: *longbench  # paper
  longbench2_single_tasks: *longbench  # ours: a guess at the paper's fourth category
