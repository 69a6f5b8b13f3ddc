# Efficient-DLM's 12 tasks (arXiv 2512.14067). Its average, (4 coding + 2 math + MMLU + 5 commonsense) / 12, weighs
# every task the same, and its TPF and tokens/s are means over the six that generate.
# The data sets are the paper's. Which of the harness's variants stands for each is our choice.
batch_size: 1  # paper
tasks:
  gsm8k:  # paper
    shots: 8  # paper
    max_new_tokens: 256  # paper
    metric: exact_match,flexible-extract  # ours
  minerva_math:  # paper
    shots: 4  # paper
    max_new_tokens: 512  # paper
    metric: math_verify,none  # ours
  humaneval:  # paper
    shots: 0  # paper
    max_new_tokens: 512  # paper
    metric: pass@1,create_test  # ours
  humaneval_plus:  # paper
    shots: 0  # paper
    max_new_tokens: 512  # paper
    metric: pass@1,create_test  # ours
  mbpp:  # paper
    shots: 3  # paper
    max_new_tokens: 512  # paper
    metric: pass_at_1,none  # ours
  mbpp_plus:  # paper. The harness runs only the first three tests of each problem, not EvalPlus's many
    shots: 3  # paper
    max_new_tokens: 512  # paper
    metric: pass_at_1,none  # ours
  mmlu:  # paper
    shots: 5  # ours
    metric: acc,none  # ours
  arc_easy:  # paper
    shots: 0  # ours
    metric: acc,none  # ours
  arc_challenge:  # paper
    shots: 0  # ours
    metric: acc_norm,none  # ours
  hellaswag:  # paper
    shots: 0  # ours
    metric: acc_norm,none  # ours
  piqa:  # paper
    shots: 0  # ours
    metric: acc,none  # ours
  winogrande:  # paper
    shots: 5  # ours
    metric: acc,none  # ours
