# Sigma's six tasks for base models (arXiv 2610.02665), and their mean. The paper's prompts are few-shot, with answers
# of 256 or 512 tokens. Our summary of it does not say which for each task, so the numbers are Efficient-DLM's.
# Its errors are over ten seeds: repeat the command with another --seed_everything.
tasks:
  gsm8k:  # paper
    shots: 8  # ours
    max_new_tokens: 256  # ours
    metric: exact_match,flexible-extract  # ours
  minerva_math:  # paper
    shots: 4  # ours
    max_new_tokens: 512  # ours
    metric: math_verify,none  # ours
  humaneval:  # paper
    shots: 0  # ours
    max_new_tokens: 512  # ours
    metric: pass@1,create_test  # paper
  humaneval_plus:  # paper
    shots: 0  # ours
    max_new_tokens: 512  # ours
    metric: pass@1,create_test  # paper
  mbpp:  # paper
    shots: 3  # ours
    max_new_tokens: 512  # ours
    metric: pass_at_1,none  # paper
  mbpp_plus:  # paper. The harness runs only the first three tests of each problem, not EvalPlus's many
    shots: 3  # ours
    max_new_tokens: 512  # ours
    metric: pass_at_1,none  # paper
