# Sigma's ten tasks for instruct models (arXiv 2610.02665): math, code, knowledge and instructions, without thinking.
# Our summary of the paper names six of them and none of their lengths. The other four are our guess, and the harness
# has three of those. So this average is not the paper's.
# For a model that thinks by default, add --model.chat_template_kwargs '{enable_thinking: false}'.
lacks: LiveCodeBench, our guess at the tenth task, which the harness does not have  # ours
defaults:
  chat: true  # paper
  shots: 0  # ours
tasks:
  gsm8k_cot_zeroshot:  # ours
    max_new_tokens: 1024  # ours
    metric: exact_match,flexible-extract  # ours
  minerva_math500:  # paper
    max_new_tokens: 4096  # ours
    metric: math_verify,none  # ours
  aime24:  # ours
    max_new_tokens: 8192  # ours
    metric: exact_match,none  # ours
  aime25:  # paper
    max_new_tokens: 8192  # ours
    metric: exact_match,none  # ours
  humaneval_instruct:  # paper
    max_new_tokens: 1024  # ours
    metric: pass@1,create_test  # ours
  mbpp_instruct:  # ours
    max_new_tokens: 1024  # ours
    metric: pass_at_1,extract_code  # ours
    # After the harness's own prefix, which ends in a newline, its filter takes a leading `def` for the language.
    config: {gen_prefix: "```python"}  # ours
  gpqa_diamond_cot_zeroshot:  # paper. Diamond is our choice, and the Hub asks for a login
    max_new_tokens: 4096  # ours
    metric: exact_match,flexible-extract  # ours
  mmlu_llama:  # paper: MMLU by generation. This prompt for it is our choice
    max_new_tokens: 10  # ours
    metric: exact_match,strict_match  # ours
  ifeval:  # paper
    max_new_tokens: 1280  # ours
    metric: inst_level_loose_acc,none  # paper
